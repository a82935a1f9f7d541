#include "daemon/state.h"

#include "daemon/accounts/elastic.h"
#include "daemon/accounts/wanted.h"
#include "daemon/recovery/keeping.h"

void state_settle(state *state) {
    keeping_flush(&state->accounts);
    queue_review(&state->admission);
    wanted_publish(&state->accounts);
    ceilings_publish(&state->accounts);
}

void state_remove_tenant(state *state, tenant *tenant) {
    queue_forget_tenant(&state->admission, tenant);
    scheduler_forget_tenant(&state->scheduler, tenant);
    tenant_destroy(tenant);
    state_settle(state);
}
