/* Taking a tenant's word for what an earlier connection granted it. That memory exists, so it is
 * charged even past the pool's size or a quota. */
#include "base/error.h"
#include "daemon/requests/request.h"

/* An id is no proof of anything. So a declaration shares an extent only if that could give it no
 * more than an open would have. Otherwise it is charged for one of its own. */
static extent *find_shared(const exchange *exchange, const tenant_hold *hold, uint64_t id) {
    const daemon_request *request = &exchange->request;
    const credentials *who = &exchange->tenant->who;
    extent *known = tree_find(&exchange->tenant->accounts->ledger.extents, &id, compare_ids);
    if (!known || !hold->name || known->pool != hold->pool || known->size != request->size ||
        !(request->flags & FLAG_ASLEEP ? known->movable : known->resident && !known->empty))
        return NULL;
    const publication *published = known->publication;
    if (!published)
        return known->declared && request->kind == HOLD_ATTACHMENT ? known : NULL;
    return published->entry == hold->name && may_know_of(who, &published->as) ? known : NULL;
}

/* The name may have lost its history, since the tenant attached. */
static void continue_versions(const exchange *exchange, const tenant_hold *hold) {
    const daemon_request *request = &exchange->request;
    const segment *now = &hold->name->segments[hold->pool->index];
    if (!now->extent ||
        (now->extent->id != request->extent && now->extent->id != ~request->extent &&
         may_know_of(&exchange->tenant->who, now)))
        name_continue_after(hold->name, hold->pool, request->segment_version,
                            (instant)request->published_at);
}

/* What is asleep has its contents with the tenant, so it can come back as a buffer of its own. */
static int adopt(exchange *exchange, tenant_hold *hold, hold_kind kind) {
    const daemon_request *request = &exchange->request;
    ledger *ledger = &exchange->tenant->accounts->ledger;
    uint64_t id = request->extent;
    extent *extent = find_shared(exchange, hold, id);
    /* Tenants may have memory that the segment itself has lost. They share one stand-in for it. */
    if (!extent && tree_find(&ledger->extents, &id, compare_ids))
        extent = find_shared(exchange, hold, id = ~id);
    hold->asleep = request->flags & FLAG_ASLEEP;
    if (extent) {
        extent->references++;
        hold->was_draft = kind == HOLD_DRAFT;
        hold_set(hold, HOLD_ATTACHMENT, extent);
        return 0;
    }
    if (request->size > LARGEST_EXTENT || hold->pool->used > UINT64_MAX / 4)
        return fail(EINVAL, "a declared extent is larger than any device");
    int status =
        ledger_new_extent(ledger, hold->pool, hold->asleep ? 0 : id, request->size, &extent);
    if (status != 0)
        return status;
    if (!hold->asleep)
        extent_charge(extent, exchange->tenant->job->payers);
    extent->declared = kind == HOLD_ATTACHMENT && !hold->asleep;
    hold_set(hold, hold->asleep ? HOLD_BUFFER : kind, extent);
    return 0;
}

int serve_declare(exchange *exchange, tenant_hold *hold) {
    const daemon_request *request = &exchange->request;
    accounts *accounts = exchange->tenant->accounts;
    hold_kind kind = request->kind;
    if (kind == HOLD_TURN) {
        hold_set_turn(hold, request);
        return 0;
    }
    if (kind == HOLD_BUFFER && request->flags & FLAG_ELASTIC)
        return declare_elastic(exchange, hold);
    if (kind != HOLD_BUFFER && kind != HOLD_ATTACHMENT && kind != HOLD_DRAFT)
        return fail(EINVAL, "that kind of hold cannot be declared");
    int status = ledger_find_pool(&accounts->ledger, request->device, &hold->pool);
    if (status == 0 && (kind != HOLD_BUFFER || request->segment_version))
        status = names_acquire(&accounts->names, request->name_space, request->name, &hold->name);
    if (status == 0 && kind == HOLD_DRAFT)
        status = check_may_create_in(&exchange->tenant->who, hold->name->name_space);
    if (status != 0)
        return status;
    hold->replace = request->flags & FLAG_REPLACE;
    hold->is_copy = request->flags & FLAG_COPY;
    hold->sleeps = request->flags & FLAG_SLEEPS;
    hold->fixed = request->flags & FLAG_FIXED;
    if (request->segment_version)
        continue_versions(exchange, hold);
    if (request->extent || (request->flags & FLAG_ASLEEP))
        status = adopt(exchange, hold, kind);
    else
        hold_set(hold, kind, NULL);
    exchange->reply.extent = hold->extent ? hold->extent->id : 0;
    if (hold->sleeps && (hold->kind == HOLD_DRAFT || hold_can_sleep(hold)))
        exchange->reply.flags |= FLAG_SLEEPS;
    return status;
}
