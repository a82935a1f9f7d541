/* Who goes first. Waiters go in the scheduler's order, and then in the order of arrival. Only
 * entries to a turn queue behind others. Whatever is already inside a turn goes ahead, since the
 * rest wait for it.
 *
 * An entry to a group that is in its turn needs no memory, but lets the turn go on. If such entries
 * always joined, overlapping ones would starve a rival. If they never did, a thread that holds the
 * turn and waits for a helper thread that enters it would deadlock. So an entry joins once it has
 * queued for a grace period, and others may too until the oldest open entry ends. The next grace
 * period is twice as long, so that in the end it outlasts the entries.
 *
 * It is the same between ranks, except that an entry which follows the others into their round
 * joins at once. An entry that begins a round queues behind the rivals of every rank.
 *
 * An elastic buffer that grows leaves alone the room that is being gathered for a waiter with a
 * better right. Its own wait holds up an equal's entry only briefly, and only if that needs room.
 */
#include "daemon/accounts/ranks.h"
#include "daemon/admission/control_groups.h"
#include "daemon/admission/shrinking.h"
#include "daemon/admission/together.h"

#define FIRST_GRACE SECOND
#define FIRST_GRACE_OF_RANKS (200 * MILLISECOND)
#define MAX_DOUBLINGS 16

static bool encloses(const tenant_hold *turn, const claim *claim) {
    for (size_t i = 0; i < MAX_NESTING && claim->outers[i]; i++)
        if (claim->outers[i] == turn->label)
            return true;
    return claim->blocks_process || (claim->thread && turn->thread == claim->thread);
}

bool claim_is_inside(const claim *claim, const tenant_group *group) {
    if (group->tenant != claim->group->tenant)
        return false;
    const tenant_hold *turn = NULL;
    LIST_FOREACH(turn, &group->turns, link)
        if (encloses(turn, claim) || (group == claim->group && !claim->enters))
            return true;
    return false;
}

bool waiter_is_silent(const waiter *waiter, instant now) {
    return now - waiter->heard > SILENCE;
}

/* A job at its listener's ceiling must not pass it by its groups. So theirs count down from the
 * highest at that listener, which keeps their order. */
static int64_t group_rank(const tenant_group *group) {
    const job *job = group->tenant->job;
    const listener *listener = &group->tenant->accounts->listeners[job->listener];
    return (int64_t)group->priority -
           (job->priority >= listener->max_priority ? listener->top_group_priority : 0);
}

int group_compare_priority(const tenant_group *a, const tenant_group *b) {
    int64_t left = a->tenant->job->priority, right = b->tenant->job->priority;
    if (left == right) {
        left = group_rank(a);
        right = group_rank(b);
    }
    return (left > right) - (left < right);
}

static bool goes_before(const claim *a, const claim *b) {
    int order = group_compare_priority(a->group, b->group);
    return order ? order > 0 : a->inside || a->since < b->since;
}

uint64_t group_pools(const tenant_group *group) {
    uint64_t pools = 0;
    const tenant_hold *hold = NULL;
    LIST_FOREACH(hold, &group->holds, link)
        pools |= hold->extent ? (uint64_t)1 << hold->pool->index : 0;
    return pools ? pools : UINT64_MAX;
}

static bool contends(const claim *waiting, const tenant_group *group, uint64_t pools) {
    const job *theirs = waiting->group->tenant->job, *ours = group->tenant->job;
    bool short_for_both = waiting->host_lack && claim_shares_control_group(waiting, &ours->payers);
    return waiting->group != group &&
           (pools & (waiting->short_pools | (short_for_both ? 1 /* the host */ : 0) |
                     (theirs == ours ? waiting->short_for_job : 0) |
                     (theirs->uid == ours->uid ? waiting->short_for_user : 0) |
                     (theirs->listener == ours->listener ? waiting->short_for_listener : 0)));
}

static bool may_join(const claim *claim, instant now, step *joining) {
    tenant_group *group = claim->group;
    if (LIST_EMPTY(&group->turns))
        return false;
    if (group->held_open_by || claim->since <= group->busy_since)
        return true;
    instant grace = FIRST_GRACE << MIN(group->joining_periods, MAX_DOUBLINGS);
    if (now - MAX(claim->since, group->joining_ended_at) >= grace)
        joining->group = group;
    return joining->group;
}

static bool may_join_ranks(const claim *claim, waiter *rival, instant now, step *joining) {
    const tenant_group *group = claim->group;
    tenant_group *ahead = group_is_in_turn(group) ? NULL : rank_in_turn(group);
    if (!ahead || ahead->round > group->round)
        return ahead;
    EACH_RANK(rank, group)
        if (rank->held_open_by)
            return true;
    bool needs_a_turn = rival->claim.stalled_at > group->idle_since || rival->claim.sleeps_job;
    if (needs_a_turn && now - claim->since >= FIRST_GRACE_OF_RANKS
                                                  << MIN(rival->times_passed, MAX_DOUBLINGS))
        *joining = (step){STEP_LET_JOIN, .group = ahead, .passed = rival};
    return joining->group;
}

static uint64_t pools_of_ranks(const tenant_group *group) {
    uint64_t pools = group_pools(group);
    EACH_RANK(rank, group)
        pools |= group_pools(rank) == UINT64_MAX ? 0 : group_pools(rank);
    return pools;
}

/* The turn that the rival waits for may itself be waiting for this entry, to another of its
 * process's groups. That is let past while a turn older than the rival is open, and only if the
 * rival could not have gone on without the group anyway. */
static bool may_pass(const claim *claim, const struct claim *rival, instant now) {
    if (!LIST_EMPTY(&claim->group->turns) || rival->stalled_at <= claim->group->idle_since ||
        now - rival->since < FIRST_GRACE)
        return false;
    const tenant_group *group = NULL;
    const tenant_hold *turn = NULL;
    LIST_FOREACH(group, &claim->group->tenant->groups, link)
        LIST_FOREACH(turn, &group->turns, link)
            if (turn->began < rival->since)
                return true;
    return false;
}

static uint64_t pools_needed(const claim *claim) {
    uint64_t pools = 0;
    for (size_t i = 0; i < MAX_DEVICES; i++)
        pools |= (uint64_t)(claim->need[i] > 0) << i;
    return pools;
}

static bool holds_up_entry(const claim *waiting, const claim *entry, instant now) {
    return !waiting->grows || group_compare_priority(waiting->group, entry->group) > 0 ||
           (now - waiting->since < SILENCE && pools_needed(entry));
}

static bool has_better_right(const claim *waiting, const claim *growth) {
    int order = group_compare_priority(waiting->group, growth->group);
    if (order)
        return order > 0;
    return !waiting->grows || waiting->part < growth->part ||
           (waiting->part == growth->part && waiting->since < growth->since);
}

waiter *claim_find_gatherer(const claim *claim, instant now) {
    waiter *each = NULL, *found = NULL;
    TAILQ_FOREACH(each, &claim->admission->waiters, link) {
        const struct claim *other = &each->claim;
        if (!other->gathers || waiter_is_silent(each, now) || other->since == claim->since)
            continue;
        if (growth_is_capped_by(claim, other))
            return each;
        bool may_wait_for_claim = claim->inside && other->stalled_at;
        if (!may_wait_for_claim && contends(other, claim->group, pools_needed(claim)) &&
            has_better_right(other, claim))
            found = each;
    }
    return found;
}

waiter *claim_find_rival(const claim *claim, bool has_room, instant now, step *joining) {
    const tenant_group *group = claim->group;
    const struct waiter_list *waiters = &claim->admission->waiters;
    if (TAILQ_EMPTY(waiters) || claim->inside)
        return NULL;
    bool together = ranks_go_together(claim);
    uint64_t pools = together ? pools_of_ranks(group) : group_pools(group);
    waiter *each = NULL, *rival = NULL;
    TAILQ_FOREACH(each, waiters, link) {
        const struct claim *other = &each->claim;
        bool commanded = other->sleeps_job == (uintptr_t)group->tenant->job && group->takes_turns &&
                         group->slept_at < other->since;
        if (!waiter_is_silent(each, now) &&
            (commanded || !together || !group_is_rank_of(other->group, group)) &&
            (commanded || (contends(other, group, pools) && goes_before(other, claim) &&
                           holds_up_entry(other, claim, now))))
            rival = each;
    }
    bool goes_on = !rival || may_join(claim, now, joining) ||
                   (together && may_join_ranks(claim, rival, now, joining)) ||
                   (has_room && may_pass(claim, &rival->claim, now));
    return goes_on ? NULL : rival;
}
