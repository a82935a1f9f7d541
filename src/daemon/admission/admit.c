/* Carrying out the plans for a claim, until it is granted, queued or refused. */
#include "base/error.h"
#include "daemon/accounts/children.h"
#include "daemon/accounts/elastic.h"
#include "daemon/accounts/ranks.h"
#include "daemon/accounts/wanted.h"
#include "daemon/admission/control_groups.h"
#include "daemon/admission/orders.h"
#include "daemon/admission/shrinking.h"
#include "daemon/recovery/keeping.h"

#include <stdlib.h>

static void take_step(const step *step, const claim *claim, instant now) {
    tenant_hold *turn = NULL;
    switch (step->kind) {
    case STEP_TRIM:
        order_trim(step->tenant, now);
        break;
    case STEP_EVICT:
        extent_evict(step->extent);
        break;
    case STEP_SHRINK:
        ceiling_set(step->elastic, claim->since, step->ceiling, now);
        break;
    case STEP_CHECK:
    case STEP_SLEEP:
        order_group(step->group, step->kind == STEP_CHECK ? ORDER_CHECK : ORDER_SLEEP, now);
        break;
    case STEP_WANT:
        EACH_RANK(rank, step->group)
            if (rank == step->group ||
                (group_is_in_turn(rank) && !ranks_share_a_process(rank, claim->group)))
                wanted_mark(rank, claim->since, step->urgency);
        break;
    case STEP_LET_JOIN:
        LIST_FOREACH(turn, &step->group->turns, link)
            step->group->held_open_by = turn;
        if (step->passed)
            step->passed->times_passed++;
    }
}

/* Gives 0 once there is room, 1 if a plan has made some, or a failure. See plan_make(). */
static int follow_plan(exchange *exchange, claim *claim, pool *full, instant now) {
    plan plan = plan_make(claim, full, now);
    for (size_t i = 0; i < plan.step_count && !plan.out_of_memory; i++)
        take_step(&plan.steps[i], claim, now);
    free(plan.steps);
    if (plan.out_of_memory)
        return fail_no_memory();
    if (plan.verdict == VERDICT_REFUSE)
        return full ? fail_while(-ENOMEM, "the pool has room, but other memory fills the card")
                    : explain_refusal(claim, &plan.limit);
    if (plan.verdict == VERDICT_REFUSE_GROWTH)
        return explain_refusal_for(plan.rival);
    if (plan.verdict == VERDICT_PLAN_AGAIN) /* only the tenant can see whether it still lacks any */
        claim->host_lack = 0;
    if (plan.verdict != VERDICT_WAIT)
        return plan.verdict == VERDICT_PLAN_AGAIN;
    explain_wait(&plan);
    exchange->reply.flags |= plan.may_begin ? FLAG_GRADUAL : 0;
    return queue_wait(exchange, claim, plan.rival);
}

/* On failure, gives the pool that it happened in. */
static int realise_all(const claim *claim, extent **extents, size_t count, pool **failed) {
    uint64_t mark = ++claim->admission->accounts->last_mark;
    int status = 0;
    keeping_flush(claim->admission->accounts); /* so that what was evicted is free */
    for (size_t i = 0; i < count && status == 0; i++) {
        if (extents[i]->resident)
            continue;
        extents[i]->tallied_in = mark;
        *failed = extents[i]->pool;
        status = extent_realise(extents[i], claim->group->tenant->job->payers);
    }
    for (size_t i = 0; i < count && status < 0; i++)
        if (extents[i]->tallied_in == mark)
            extent_evict(extents[i]);
    return status;
}

static int pursue(exchange *exchange, claim *claim, extent **extents, size_t count, instant now) {
    accounts *accounts = exchange->tenant->accounts;
    if (!claim_has_room(claim))
        children_review(&accounts->ledger, false);
    int status = 1;
    while (status > 0) {
        pool *failed = NULL;
        status = follow_plan(exchange, claim, NULL, now);
        if (status != 0)
            continue;
        status = realise_all(claim, extents, count, &failed);
        if (status == -ENOMEM && failed && !failed->facts.on_host)
            status = follow_plan(exchange, claim, failed, now);
        else if (status < 0)
            error_prepend("in the daemon");
    }
    if (status < 0 && status != -EINPROGRESS)
        queue_unask(accounts, claim->since);
    return status;
}

int admission_admit(exchange *exchange, extent **extents, size_t count) {
    instant now = clock_now();
    claim claim;
    claim_begin(exchange, &claim, now);
    unsigned absent = 0;
    for (size_t i = 0; i < count; i++) {
        absent += !extents[i]->resident;
        uint64_t *need = &claim.need[extents[i]->pool->index];
        if (!extents[i]->resident && extents[i]->wanted_in != claim.mark)
            *need = MIN(*need + extents[i]->bytes, UINT64_MAX / 4);
        extents[i]->wanted_in = claim.mark;
    }
    int status = tenant_check_usage(exchange->tenant, (usage){.files = absent});
    if (status == 0 && absent)
        status = queue_await_recovery(exchange);
    if (status == 0 && exchange->request.operation == DAEMON_FETCH &&
        exchange->request.flags & FLAG_GRADUAL)
        return claim_has_room(&claim) ? realise_all(&claim, extents, count, &(pool *){NULL})
                                      : fail(EBUSY, "its room has not come yet");
    if (status == 0)
        status = pursue(exchange, &claim, extents, count, now);
    if (status == 0 && absent && !claim.enters)
        claim.group->grew_at = now;
    return status;
}

static int take_if_free(const claim *claim, instant now) {
    limit limit;
    const waiter *rival = claim_find_gatherer(claim, now);
    if (claim_next_limit(claim, &(size_t){0}, &limit))
        return explain_refusal(claim, &limit);
    return rival ? explain_refusal_for(rival) : 0;
}

static bool anyone_waits_for_room(const claim *claim, instant now) {
    const waiter *each = NULL;
    TAILQ_FOREACH(each, &claim->admission->waiters, link)
        if (each->claim.gathers && each->claim.since != claim->since &&
            !waiter_is_silent(each, now))
            return true;
    return false;
}

int admission_resize(exchange *exchange, const elastic *buffer, uint64_t *size) {
    const daemon_request *request = &exchange->request;
    uint64_t has = buffer->hold->extent->bytes;
    instant now = clock_now();
    claim claim;
    claim_begin(exchange, &claim, now);
    uint64_t *need = &claim.need[buffer->hold->pool->index];
    *need = *size - MIN(*size, has);
    claim.resizes = true;
    claim.grows = *size > request->minimum;
    claim.spares_groups = request->flags & (FLAG_NO_SLEEP | FLAG_IF_FREE);
    claim.part = group_part_in(claim.group, buffer->hold->pool) + *need;
    int status = *need ? queue_await_recovery(exchange) : 0;
    if (status == 0 && *need)
        status = request->flags & FLAG_IF_FREE ? take_if_free(&claim, now)
                                               : pursue(exchange, &claim, NULL, 0, now);
    uint64_t ample = *size + MIN(request->slack, LARGEST_EXTENT - *size);
    *need = ample - MIN(ample, has);
    if (status == 0 && claim_has_room(&claim) && !anyone_waits_for_room(&claim, now) &&
        !exchange->tenant->accounts->awaited)
        *size = ample;
    return status;
}

/* Only the driver can say whether a card has room, so an extent of that size is made and let go. */
static int make_room_on_card(exchange *exchange, claim *claim, instant now) {
    ledger *ledger = &exchange->tenant->accounts->ledger;
    pool *pool = NULL;
    extent *trial = NULL;
    int status = ledger_find_pool(ledger, exchange->request.device, &pool);
    if (status == 0)
        status =
            ledger_new_extent(ledger, pool, 0, MIN(exchange->request.size, pool->capacity), &trial);
    claim->resizes = true;
    claim->spares_groups = exchange->request.flags & FLAG_NO_SLEEP;
    if (status == 0)
        status = pursue(exchange, claim, &trial, 1, now);
    ledger_drop(ledger, trial);
    return status;
}

int serve_make_room(exchange *exchange) {
    instant now = clock_now();
    claim claim;
    claim_begin(exchange, &claim, now);
    if (device_kind_of(exchange->request.device))
        return make_room_on_card(exchange, &claim, now);
    claim.spares_groups = exchange->request.flags & FLAG_NO_SLEEP;
    claim.host_lack = MIN(exchange->request.size, LARGEST_EXTENT);
    claim_find_control_group(&claim, exchange->request.levels);
    int status = queue_await_recovery(exchange);
    if (status < 0)
        return status;
    status = pursue(exchange, &claim, NULL, 0, now);
    const tenant_group *each = NULL;
    LIST_FOREACH(each, &exchange->tenant->accounts->turn_takers, taker_link)
        if (status == -ENOMEM && each->stuck && each->waiters && each != exchange->group)
            exchange->reply.flags = FLAG_WAIT;
    return status;
}
