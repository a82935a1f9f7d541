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
    int status = ledger_new_extent(&exchange->tenant->state->ledger, hold->pool, 0,
                                   exchange->request.size, &extent);
    hold->asleep = true;
    if (status == 0)
        hold_set(hold, HOLD_BUFFER, extent);
    return status;
}

/* An id is no proof of anything. So a declaration shares an extent only if that could give it no
 * more than an open would. Otherwise it is charged for one of its own. */
static extent *find_shared(const exchange *exchange, const tenant_hold *hold) {
    const daemon_request *request = &exchange->request;
    extent *known =
        tree_find(&exchange->tenant->state->ledger.extents, &request->extent, compare_ids);
    if (!known || !hold->name || known->pool != hold->pool || known->size != request->size ||
        !known->resident || known->empty)
        return NULL;
    const segment *segment = &hold->name->segments[hold->pool->index];
    bool may_open = segment->extent == known && may_access(&exchange->tenant->who, segment, false);
    return known->declared || may_open ? known : NULL;
}

static int adopt(exchange *exchange, tenant_hold *hold, hold_kind kind) {
    const daemon_request *request = &exchange->request;
    extent *extent = find_shared(exchange, hold);
    if (extent) { /* if it is declared as a draft, it was published and the reply was lost */
        extent->references++;
        hold_set(hold, HOLD_ATTACHMENT, extent);
        return 0;
    }
    if (request->size > LARGEST_EXTENT || hold->pool->used > UINT64_MAX / 4)
        return fail(EINVAL, "a declared extent is larger than any device");
    int status = ledger_new_extent(&exchange->tenant->state->ledger, hold->pool, request->extent,
                                   request->size, &extent);
    if (status != 0)
        return status;
    extent_charge(extent, exchange->tenant->job->payers);
    extent->declared = kind == HOLD_ATTACHMENT;
    if (kind == HOLD_DRAFT)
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
