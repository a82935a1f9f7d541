/* Room comes first from spare extents, then from segments that nobody has awake, then from elastic
 * buffers, and then, for a turn, from idle groups: the least important first, and among equals the
 * longest idle.
 *
 * A claim waits only for memory that can come. So it is refused at once if it depends on a program
 * that takes no turns, or on a turn that cannot end until the claim itself is granted.
 *
 * Nobody sleeps in vain: where it takes several groups, each first says that it can. */
#include "daemon/accounts/ranks.h"
#include "daemon/admission/orders.h"
#include "daemon/admission/shrinking.h"
#include "daemon/admission/together.h"

#include <stdlib.h>
#include <string.h>

#define TIME_FOR_RANKS (2 * SECOND)
#define TIME_FOR_CHILDREN_TO_END SECOND /* after their parent */
#define MOST_SLEEPERS_TO_SIFT 64

static accounts *accounts_of(const claim *claim) {
    return claim->group->tenant->accounts;
}

static bool would_help(const claim *claim, const limit *limit, const extent *extent) {
    return limit_covers(limit, extent) && extent->wanted_in != claim->mark;
}

static uint64_t spare_of(const tenant *tenant, const limit *limit) {
    return tenant->job && limit_is_paid_by(limit, tenant->job->payers)
               ? tenant_spare(tenant, limit->pool, NULL)
               : 0;
}

static uint64_t dormant_bytes(const claim *claim, const limit *limit) {
    uint64_t bytes = 0;
    const extent *each = NULL;
    TAILQ_FOREACH(each, &limit->pool->dormant, dormant_link)
        bytes += would_help(claim, limit, each) ? each->bytes : 0;
    return bytes;
}

static bool yields(const tenant_hold *hold, const claim *claim, const limit *limit) {
    return !hold->asleep && hold_can_sleep(hold) && would_help(claim, limit, hold->extent);
}

/* What the group's sleep would add to that of the groups already tallied under `mark`. A segment
 * counts once all its holders have been. What the group is expected to give by shrinking does not.
 */
static uint64_t tally(const tenant_group *group, const claim *claim, const limit *limit,
                      uint64_t mark) {
    uint64_t bytes = 0;
    const tenant_hold *hold = NULL;
    LIST_FOREACH(hold, &group->holds, link) {
        if (!yields(hold, claim, limit))
            continue;
        extent *extent = hold->extent;
        extent->tally = extent->tallied_in == mark ? extent->tally + 1 : 1;
        extent->tallied_in = mark;
        bytes += extent->tally == extent->awake ? extent->bytes : 0;
    }
    return bytes - MIN(bytes, group->offer);
}

/* An elastic buffer that grows does not end an equal's turn: the two share what there is. */
static bool may_sleep_for(const tenant_group *group, const claim *claim) {
    if (claim->grows && group_is_in_turn(group) && group_compare_priority(group, claim->group) >= 0)
        return false;
    if (claim->spares_ranks && group_is_rank_of(group, claim->group))
        return false;
    return claim_may_evict(claim) && group != claim->group &&
           !group_has_obeyed(group, ORDER_SLEEP, claim->since);
}

/* What children may be about to give up, as they follow their parent. */
static uint64_t bytes_of_new_orphans(const claim *claim, const limit *limit, instant now) {
    uint64_t bytes = 0;
    const extent *each = NULL;
    LIST_FOREACH(each, &accounts_of(claim)->ledger.in_children, children_link)
        if (would_help(claim, limit, each) && each->awake == 1 && (!each->named || each->saved) &&
            now - each->in_children_since < TIME_FOR_CHILDREN_TO_END)
            bytes += each->bytes;
    return bytes;
}

/* An absent tenant that takes turns may sleep once it is back. It is then the obstacle. */
static uint64_t tally_absent(plan *plan, const claim *claim, const limit *limit, uint64_t mark) {
    uint64_t bytes = 0;
    for (const tenant *each = TAILQ_FIRST(&accounts_of(claim)->tenants); each && each->absent;
         each = TAILQ_NEXT(each, link)) {
        const tenant_group *stand_ins = LIST_FIRST(&each->groups);
        bool may_sleep = stand_ins && each->has_taken_turns && may_sleep_for(stand_ins, claim);
        uint64_t theirs = may_sleep ? tally(stand_ins, claim, limit, mark) : 0;
        if (theirs)
            plan->obstacle = (obstacle){OBSTACLE_ABSENT, each, NULL};
        bytes += theirs;
    }
    return bytes;
}

static bool can_be_met(plan *plan, const claim *claim, const limit *limit) {
    accounts *accounts = accounts_of(claim);
    uint64_t hope = dormant_bytes(claim, limit) + offers_count(claim, limit, plan->now, false);
    uint64_t mark = ++accounts->last_mark;
    const tenant_group *group = NULL;
    LIST_FOREACH(group, &accounts->turn_takers, taker_link)
        if (!group->stuck && may_sleep_for(group, claim))
            hope += tally(group, claim, limit, mark);
    if (hope < limit->lack)
        hope +=
            tally_absent(plan, claim, limit, mark) + bytes_of_new_orphans(claim, limit, plan->now);
    for (const tenant *each = TAILQ_FIRST(&accounts->tenants); each && hope < limit->lack;
         each = TAILQ_NEXT(each, link))
        hope += spare_of(each, limit);
    return hope >= limit->lack && limit->lack <= limit->used;
}

/* Puts a limit that cannot be met in the plan, if there is one. */
static bool find_hopeless(plan *plan, const claim *claim) {
    for (size_t index = 0; claim_next_limit(claim, &index, &plan->limit);)
        if (!can_be_met(plan, claim, &plan->limit))
            return true;
    return false;
}

/* The ranks that an entry follows into their round are taken to be waiting for it, once it has been
 * queued for a while. */
static bool is_awaited_by_ranks(const claim *claim, instant now) {
    const tenant_group *ahead = claim->enters ? rank_in_turn(claim->group) : NULL;
    return ahead && ahead->round > claim->group->round && now - claim->since >= TIME_FOR_RANKS &&
           ranks_go_together(claim);
}

static void mark_enclosing(const claim *claim) {
    tenant_group *group = NULL;
    LIST_FOREACH(group, &claim->group->tenant->groups, link)
        group->stuck |= claim_is_inside(claim, group);
}

static void mark_waiting_for(const claim *claim) {
    mark_enclosing(claim);
    EACH_RANK(rank, claim->group)
        rank->stuck |= !claim->inside && group_is_in_turn(rank);
}

/* Marks the groups whose turns cannot end before the claim is granted: its own, and those of
 * waiters that can be granted only after it. */
static void mark_stuck(const claim *claim, instant now) {
    accounts *accounts = accounts_of(claim);
    waiter *each = NULL;
    TAILQ_FOREACH(each, &claim->admission->waiters, link)
        each->stuck = claim->inside && each->claim.since != claim->since &&
                      !waiter_is_silent(each, now) &&
                      (each->claim.inside || is_awaited_by_ranks(&each->claim, now));
    for (bool changed = true; changed;) {
        tenant_group *group = NULL;
        LIST_FOREACH(group, &accounts->turn_takers, taker_link)
            group->stuck = false;
        mark_enclosing(claim);
        TAILQ_FOREACH(each, &claim->admission->waiters, link)
            if (each->stuck)
                mark_waiting_for(&each->claim);
        changed = false;
        TAILQ_FOREACH(each, &claim->admission->waiters, link) {
            if (each->stuck && !find_hopeless(&(plan){.now = now}, &each->claim)) {
                each->stuck = false;
                changed = true;
            }
        }
    }
}

/* Whoever the plan gives an order is the obstacle. */
static void blame(plan *plan, const tenant *tenant, const tenant_group *group, order_kind kind) {
    const order *order = group ? &group->order : &tenant->trim;
    bool is_new = order_would_be_new(order, kind, plan->now);
    plan->obstacle = (obstacle){OBSTACLE_ASKED, tenant, group};
    if (!is_new && order->taken)
        plan->obstacle.kind = OBSTACLE_OBEYING;
    else if (!is_new && plan->now - order->given > 100 * MILLISECOND)
        plan->obstacle.kind = OBSTACLE_SILENT;
}

static void add_order(plan *plan, tenant_group *group, order_kind kind) {
    plan_add(plan, (step){kind == ORDER_CHECK ? STEP_CHECK : STEP_SLEEP, .group = group});
}

static bool is_to_sleep(const plan *plan, const tenant_group *group) {
    for (size_t i = 0; i < plan->step_count; i++)
        if (plan->steps[i].kind == STEP_SLEEP && plan->steps[i].group == group)
            return true;
    return order_stands(&group->order, ORDER_SLEEP, plan->now);
}

/* True if a tenant that still answers has spare extents to give back. */
static bool call_in_spares(plan *plan, const claim *claim, const limit *limit) {
    bool coming = false;
    tenant *each = NULL;
    TAILQ_FOREACH(each, &accounts_of(claim)->tenants, link) {
        if (!spare_of(each, limit))
            continue;
        plan_add(plan, (step){STEP_TRIM, .tenant = each});
        if (!coming)
            blame(plan, each, NULL, ORDER_TRIM);
        coming |= !order_is_overdue(&each->trim, plan->now);
    }
    return coming;
}

static void evict_dormant(plan *plan, const claim *claim, const limit *limit) {
    uint64_t freed = 0;
    for (extent *each = TAILQ_FIRST(&limit->pool->dormant); each && freed < limit->lack;
         each = TAILQ_NEXT(each, dormant_link)) {
        if (would_help(claim, limit, each)) {
            freed += each->bytes;
            plan_add(plan, (step){STEP_EVICT, .extent = each});
        }
    }
}

static int compare_sleepers(const void *left, const void *right) {
    const tenant_group *a = *(tenant_group *const *)left, *b = *(tenant_group *const *)right;
    int order = group_compare_priority(a, b);
    return order ? order : (a->idle_since > b->idle_since) - (a->idle_since < b->idle_since);
}

static bool contributes(const tenant_group *group, const claim *claim, const limit *limit,
                        bool whole) {
    const tenant_hold *hold = NULL;
    LIST_FOREACH(hold, &group->holds, link)
        if (yields(hold, claim, limit) && (!whole || hold->extent->tally == hold->extent->awake))
            return true;
    return false;
}

/* A job's ranks sleep together. */
static void put_to_sleep(plan *plan, tenant_group *victim, const claim *claim) {
    add_order(plan, victim, ORDER_SLEEP);
    blame(plan, victim->tenant, victim, ORDER_SLEEP);
    plan->may_begin |= victim->is_leaving;
    if (victim->tenant->job == claim->group->tenant->job)
        return;
    EACH_RANK(rank, victim)
        if (rank != victim && rank->takes_turns && !group_is_in_turn(rank) &&
            rank->obeyed != ORDER_SLEEP)
            add_order(plan, rank, ORDER_SLEEP);
}

/* Lists the idle groups that could help and still answer. Says what the others are doing. */
static size_t list_sleepers(plan *plan, const claim *claim, const limit *limit,
                            tenant_group **sleepers) {
    size_t count = 0;
    tenant_group *each = NULL, *busy = NULL, *late = NULL;
    LIST_FOREACH(each, &accounts_of(claim)->turn_takers, taker_link) {
        if (each->stuck || !may_sleep_for(each, claim) || !contributes(each, claim, limit, false))
            continue;
        if (!LIST_EMPTY(&each->turns)) {
            busy = busy && busy->busy_since < each->busy_since ? busy : each;
        } else if (order_is_overdue(&each->order, plan->now)) {
            add_order(plan, each, each->order.kind);
            late = each;
        } else {
            sleepers[count++] = each;
        }
    }
    if (late)
        blame(plan, late->tenant, late, late->order.kind);
    else if (busy)
        plan->obstacle = (obstacle){OBSTACLE_IN_TURN, busy->tenant, busy};
    return count;
}

static int compare_turns(const void *left, const void *right) {
    const tenant_group *a = *(tenant_group *const *)left, *b = *(tenant_group *const *)right;
    int order = group_compare_priority(a, b);
    return order ? order : (a->busy_since > b->busy_since) - (a->busy_since < b->busy_since);
}

static urgency urgency_of(const claim *claim, const tenant_group *holder) {
    if (group_compare_priority(holder, claim->group))
        return URGENCY_NOW;
    return claim->gave_way ? URGENCY_AFTER_LONG_SLICE : URGENCY_AFTER_SLICE;
}

/* Marks as few turns as would make up what the idle groups, tallied under `mark`, leave lacking:
 * the least important first, and among equals the longest. None, if the claim must also wait for
 * one that outranks it. `busy` is room for a list. Gives what they would free. */
static uint64_t call_in_turns(plan *plan, const claim *claim, const limit *limit, uint64_t lack,
                              uint64_t mark, tenant_group **busy) {
    size_t count = 0, needed = 0;
    tenant_group *each = NULL;
    LIST_FOREACH(each, &accounts_of(claim)->turn_takers, taker_link)
        if (!each->stuck && !LIST_EMPTY(&each->turns) && may_sleep_for(each, claim) &&
            group_compare_priority(each, claim->group) <= 0)
            busy[count++] = each;
    qsort(busy, count, sizeof(tenant_group *), compare_turns);
    uint64_t gain = 0;
    while (needed < count && gain < lack)
        gain += tally(busy[needed++], claim, limit, mark);
    for (size_t i = 0; gain >= lack && i < needed; i++)
        if (contributes(busy[i], claim, limit, true))
            plan_add(plan,
                     (step){STEP_WANT, .group = busy[i], .urgency = urgency_of(claim, busy[i])});
    return gain;
}

static uint64_t tally_all(tenant_group **groups, size_t count, const tenant_group *but,
                          const claim *claim, const limit *limit) {
    uint64_t bytes = 0, mark = ++accounts_of(claim)->last_mark;
    for (size_t i = 0; i < count; i++)
        bytes += groups[i] == but ? 0 : tally(groups[i], claim, limit, mark);
    return bytes;
}

/* Of groups that together make up the lack, leaves only those without which the rest would not. */
static size_t sift(tenant_group **sleepers, size_t count, const claim *claim, const limit *limit,
                   uint64_t lack) {
    for (size_t i = count <= MOST_SLEEPERS_TO_SIFT ? count - 1 : 0; i-- > 0;)
        if (tally_all(sleepers, count, sleepers[i], claim, limit) >= lack)
            memmove(sleepers + i, sleepers + i + 1, (--count - i) * sizeof(tenant_group *));
    tally_all(sleepers, count, NULL, claim, limit);
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (contributes(sleepers[i], claim, limit, true))
            sleepers[kept++] = sleepers[i];
    return kept;
}

/* True once each has said, for this claim, that nothing is in the way of its sleep. */
static bool can_all_sleep(plan *plan, tenant_group **sleepers, size_t count, const claim *claim) {
    bool all = true;
    for (size_t i = 0; i < count; i++) {
        tenant_group *each = sleepers[i];
        if (!each->tenant->answers_checks || each->checked_at >= claim->since ||
            is_to_sleep(plan, each))
            continue;
        add_order(plan, each, ORDER_CHECK);
        blame(plan, each->tenant, each, ORDER_CHECK);
        all = false;
    }
    return all;
}

/* Those that must sleep shrink first, so that they save less. Others shrink only by what that
 * leaves lacking. Gives whether any has been asked to. */
static bool shrink_before_sleep(plan *plan, tenant_group **sleepers, size_t count,
                                const claim *claim, const limit *limit, uint64_t lack) {
    size_t steps = plan->step_count;
    uint64_t freed = tally_all(sleepers, count, NULL, claim, limit);
    for (size_t i = 0; i < count; i++)
        freed += offers_take_from(plan, sleepers[i], limit);
    offers_take(plan, claim, limit, lack - MIN(lack, freed));
    return plan->step_count > steps;
}

/* The prompt buffers and the idle groups, which give `gain`, are not enough. So the slow buffers
 * are asked too: all, if no turn need end then; or else those that no turn's end could replace.
 * None is, while the claim must wait in any case for a turn that it cannot end. */
static void call_in_slow_buffers(plan *plan, const claim *claim, const limit *limit, uint64_t lack,
                                 uint64_t gain, uint64_t of_turns) {
    bool turns_suffice = offers_count(claim, limit, plan->now, true) + gain + of_turns >= lack;
    uint64_t offered = offers_count(claim, limit, plan->now, false);
    if (offered + gain < lack && (turns_suffice || offered + gain + of_turns < lack))
        return;
    tenant_group *each = NULL;
    LIST_FOREACH(each, &accounts_of(claim)->turn_takers, taker_link)
        if (offered + gain < lack && may_sleep_for(each, claim))
            each->offer = 0;
    offers_take(plan, claim, limit, offered >= lack ? lack : lack - gain);
}

/* Nobody is put to sleep until the idle groups are enough, since a turn's end may be. */
static void call_in_groups(plan *plan, claim *claim, const limit *limit, uint64_t lack) {
    uint64_t offered = offers_count(claim, limit, plan->now, true);
    if (offered >= lack) {
        offers_take(plan, claim, limit, lack);
        return;
    }
    accounts *accounts = accounts_of(claim);
    size_t count = 1, needed = 0;
    const tenant_group *each = NULL;
    LIST_FOREACH(each, &accounts->turn_takers, taker_link)
        count++;
    tenant_group **sleepers = calloc(count, sizeof(tenant_group *));
    plan->out_of_memory |= !sleepers;
    if (!sleepers)
        return;
    count = list_sleepers(plan, claim, limit, sleepers);
    qsort(sleepers, count, sizeof(tenant_group *), compare_sleepers);
    uint64_t rest = lack - offered, gain = 0, mark = ++accounts->last_mark;
    while (needed < count && gain < rest)
        gain += tally(sleepers[needed++], claim, limit, mark);
    if (gain < rest) {
        claim->stalled_at = plan->now;
        uint64_t of_turns = call_in_turns(plan, claim, limit, rest - gain, mark, sleepers);
        call_in_slow_buffers(plan, claim, limit, lack, gain, of_turns);
    } else {
        needed = sift(sleepers, needed, claim, limit, rest);
        if (!shrink_before_sleep(plan, sleepers, needed, claim, limit, lack) &&
            ((needed == 1 && !claim->short_of_several) ||
             can_all_sleep(plan, sleepers, needed, claim)))
            for (size_t i = 0; i < needed; i++)
                put_to_sleep(plan, sleepers[i], claim);
    }
    free(sleepers);
}

static enum verdict make_up(plan *plan, claim *claim, const limit *limit) {
    payers payers = claim->group->tenant->job->payers;
    uint64_t *shortages = limit->account == payers.job    ? &claim->short_for_job
                          : limit->account == payers.user ? &claim->short_for_user
                          : limit->account                ? &claim->short_for_listener
                                                          : &claim->short_pools;
    *shortages |= limit->control_group ? 0 : (uint64_t)1 << limit->pool->index;
    if (call_in_spares(plan, claim, limit))
        return VERDICT_WAIT;
    uint64_t dormant = dormant_bytes(claim, limit);
    if (dormant >= limit->lack)
        evict_dormant(plan, claim, limit);
    else
        call_in_groups(plan, claim, limit, limit->lack - dormant);
    return dormant >= limit->lack ? VERDICT_PLAN_AGAIN : VERDICT_WAIT;
}

static enum verdict find_room(plan *plan, claim *claim) {
    limit limit;
    size_t index = 0;
    if (!claim_next_limit(claim, &index, &limit))
        return VERDICT_GRANT;
    claim->short_of_several = claim_next_limit(claim, &index, &limit);
    claim->spares_ranks = ranks_go_together(claim);
    mark_stuck(claim, plan->now);
    if (find_hopeless(plan, claim))
        return VERDICT_REFUSE;
    enum verdict verdict = VERDICT_WAIT;
    for (index = 0; verdict == VERDICT_WAIT && claim_next_limit(claim, &index, &limit);)
        verdict = make_up(plan, claim, &limit);
    plan->may_begin &= claim->stalled_at != plan->now;
    return verdict;
}

/* Programs also allocate outside the pool. How much a full card lacks is unknown, so room is made a
 * piece at a time. */
static enum verdict squeeze(plan *plan, claim *claim, pool *full) {
    limit limit = {.pool = full, .capacity = full->capacity, .used = full->used, .lack = 1};
    mark_stuck(claim, plan->now);
    return can_be_met(plan, claim, &limit) ? make_up(plan, claim, &limit) : VERDICT_REFUSE;
}

typedef struct conflict {
    plan *plan;
    const claim *claim;
} conflict;

static void call_in_ranks(tenant_group *rank, void *context) {
    const conflict *found = context;
    found->plan->obstacle = (obstacle){OBSTACLE_IN_TURN, rank->tenant, rank};
    if (group_compare_priority(rank, found->claim->group) <= 0)
        plan_add(found->plan,
                 (step){STEP_WANT, .group = rank, .urgency = urgency_of(found->claim, rank)});
}

static bool waits_for_ranks(plan *plan, claim *claim) {
    uint64_t pools =
        ranks_find_conflicts(claim, plan->now, call_in_ranks, &(conflict){plan, claim});
    claim->short_pools |= pools;
    claim->stalled_at = pools ? plan->now : claim->stalled_at;
    return pools;
}

static bool asks_for_memory(const plan *plan) {
    for (const step *each = plan->steps; each && each < plan->steps + plan->step_count; each++)
        if (each->kind != STEP_WANT && each->kind != STEP_LET_JOIN)
            return true;
    return false;
}

/* A program that waited here could not shrink. */
static enum verdict yield_to_rival(const plan *plan, const claim *claim) {
    return claim->grows && growth_is_capped_by(claim, &plan->rival->claim) ? VERDICT_REFUSE_GROWTH
                                                                           : VERDICT_WAIT;
}

plan plan_make(claim *claim, pool *full, instant now) {
    plan made = {.now = now};
    step joining = {.kind = STEP_LET_JOIN};
    if (claim->enters && !full)
        made.rival = claim_find_rival(claim, claim_has_room(claim), now, &joining);
    else if (claim->grows)
        made.rival = claim_find_gatherer(claim, now);
    if (joining.group)
        plan_add(&made, joining);
    made.verdict = made.rival                      ? yield_to_rival(&made, claim)
                   : full                          ? squeeze(&made, claim, full)
                   : waits_for_ranks(&made, claim) ? VERDICT_WAIT
                                                   : find_room(&made, claim);
    claim->gathers = asks_for_memory(&made);
    return made;
}
