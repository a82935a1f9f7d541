#include "daemon/tenant.h"

#include "base/error.h"

#include <stdlib.h>

int tenant_create(state *state, const credentials *who, tenant **created) {
    tenant *fresh = calloc(1, sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    fresh->state = state;
    fresh->who = *who;
    TAILQ_INSERT_TAIL(&state->tenants, fresh, link);
    *created = fresh;
    return 0;
}

void tenant_destroy(tenant *tenant) {
    while (tenant->holds)
        tenant_release_hold(tenant, *(tenant_hold **)tenant->holds);
    TAILQ_REMOVE(&tenant->state->tenants, tenant, link);
    free(tenant->who.groups);
    free(tenant);
}

int tenant_add_hold(tenant *tenant, uint64_t id, tenant_hold **added) {
    if (tenant_find_hold(tenant, id))
        return fail(EINVAL, "the hold's id is in use");
    tenant_hold *fresh = calloc(1, sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    fresh->id = id;
    if (!tsearch(fresh, &tenant->holds, compare_ids)) {
        free(fresh);
        return fail_no_memory();
    }
    tenant->state->holds++;
    *added = fresh;
    return 0;
}

tenant_hold *tenant_find_hold(const tenant *tenant, uint64_t id) {
    return tree_find(&tenant->holds, &id, compare_ids);
}

void tenant_set_hold(tenant *tenant, tenant_hold *hold, hold_kind kind, extent *extent) {
    uint64_t before = hold->extent ? hold->extent->size : 0, after = extent ? extent->size : 0;
    tenant->resident += after - before;
    tenant->shared -= hold->kind == HOLD_ATTACHMENT ? before : 0;
    tenant->shared += kind == HOLD_ATTACHMENT ? after : 0;
    if (hold->kind == HOLD_DRAFT && kind != HOLD_DRAFT) {
        hold->name->segments[hold->pool->index].drafts--;
        name_changed(hold->name);
    } else if (hold->kind != HOLD_DRAFT && kind == HOLD_DRAFT) {
        hold->name->segments[hold->pool->index].drafts++;
        hold->name->segments[hold->pool->index].creator = tenant->who.pid;
    }
    if (hold->extent != extent)
        ledger_drop(&tenant->state->ledger, hold->extent);
    hold->extent = extent;
    hold->kind = kind;
}

void tenant_release_hold(tenant *tenant, tenant_hold *hold) {
    tenant_set_hold(tenant, hold, HOLD_WAIT, NULL);
    names_drop(&tenant->state->names, hold->name);
    tdelete(hold, &tenant->holds, compare_ids);
    tenant->state->holds--;
    free(hold);
}
