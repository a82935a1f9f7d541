/* Taking a tenant's word for what an earlier connection granted it. That memory exists, so it is
 * charged even past the pool's size or a quota. */
#include "base/error.h"
#include "daemon/request.h"
#include "device/host.h"

/* The daemon reopens a draft's memfd with its own rights, so it must not be just any file. A card's
 * fd is only passed on. */
static int check_draft(const exchange *exchange, const tenant_hold *hold) {
    const fd_list *fds = &exchange->request_fds;
    if (fds->count && hold->pool->facts.on_host &&
        !host_is_genuine(fds->fds[0], exchange->request.size))
        return fail(EINVAL, "a declared draft is not pool memory");
    return check_may_create_in(&exchange->tenant->who, hold->name->name_space);
}

/* What is asleep has its contents with the tenant, so it comes back as a buffer of its own. */
static int declare_asleep(exchange *exchange, tenant_hold *hold) {
    extent *extent = NULL;
    int status = ledger_new_extent(&exchange->tenant->state->ledger, hold->pool,
                                   exchange->request.size, &extent);
    hold->asleep = true;
    if (status == 0)
        hold_set(hold, HOLD_BUFFER, extent);
    return status;
}

static int adopt(exchange *exchange, tenant_hold *hold, hold_kind kind) {
    const daemon_request *request = &exchange->request;
    ledger *ledger = &exchange->tenant->state->ledger;
    extent *extent = NULL;
    int status = ledger_adopt(ledger, hold->pool, request->extent, request->size, &extent);
    if (status != 0)
        return status;
    if (extent->references > 1 && !extent->resident) { /* it has left the card, but not this copy */
        ledger_drop(ledger, extent);
        kind = HOLD_BUFFER;
        status = ledger_new_extent(ledger, hold->pool, request->size, &extent);
    }
    if (status != 0)
        return status;
    if (!extent->resident)
        extent_charge(extent, exchange->tenant->job->payers);
    if (kind == HOLD_DRAFT && extent->references > 1)
        kind = HOLD_ATTACHMENT; /* it was published, and the reply was lost */
    else if (kind == HOLD_DRAFT)
        extent->handle.fd = fd_list_take(&exchange->request_fds);
    hold_set(hold, kind, extent);
    return 0;
}

int serve_declare(exchange *exchange, tenant_hold *hold) {
    const daemon_request *request = &exchange->request;
    state *state = exchange->tenant->state;
    hold_kind kind = request->kind;
    if (kind == HOLD_TURN) {
        hold_set_turn(hold, request);
        return 0;
    }
    if (kind != HOLD_BUFFER && kind != HOLD_ATTACHMENT && kind != HOLD_DRAFT)
        return fail(EINVAL, "that kind of hold cannot be declared");
    int status = ledger_find_pool(&state->ledger, request->device, &hold->pool);
    if (status == 0 && kind != HOLD_BUFFER)
        status = names_acquire(&state->names, request->name_space, request->name, &hold->name);
    if (status == 0 && kind == HOLD_DRAFT)
        status = check_draft(exchange, hold);
    if (status != 0)
        return status;
    hold->replace = request->flags & FLAG_REPLACE;
    hold->is_copy = request->flags & FLAG_COPY;
    if (request->flags & FLAG_ASLEEP)
        return declare_asleep(exchange, hold);
    if (request->extent)
        return adopt(exchange, hold, kind);
    hold_set(hold, kind, NULL);
    return 0;
}
