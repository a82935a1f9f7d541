#include "daemon/admission/together.h"

#include "daemon/accounts/ranks.h"

/* Ranks that are allocating are taken to grow alike for this long. Otherwise two jobs that load at
 * once could each fill a card, and wait there for the rank that has found the other full. */
#define GROWING_TIME (10 * SECOND)
#define LONGEST_WAIT_FOR_A_GUESS (5 * SECOND) /* well within an allocation's usual timeout */

typedef struct demand {
    uint64_t bytes[MAX_DEVICES]; /* by pool */
} demand;

static accounts *accounts_of(const claim *claim) {
    return claim->group->tenant->accounts;
}

/* What a rank has in its turn. Extents that have the mark already are left out. */
static void add_rank(demand *demand, const tenant_group *rank, const claim *claim, uint64_t mark) {
    bool is_own = rank == claim->group;
    const tenant_hold *hold = NULL;
    LIST_FOREACH(hold, &rank->holds, link) {
        extent *extent = hold_can_sleep(hold) ? hold->extent : NULL;
        if (!extent || extent->tallied_in == mark)
            continue;
        bool counts = is_own
                          ? extent->resident && (!hold->asleep || extent->wanted_in == claim->mark)
                          : !hold->asleep || !group_is_in_turn(rank);
        extent->tallied_in = counts ? mark : extent->tallied_in;
        demand->bytes[extent->pool->index] += counts ? extent->bytes : 0;
    }
    for (size_t i = 0; is_own && i < MAX_DEVICES; i++)
        demand->bytes[i] += claim->need[i];
}

/* The pool that has most of a rank, and how much that is. */
static size_t home_of(const tenant_group *rank, const claim *claim, uint64_t *size) {
    demand own = {0};
    size_t home = 0;
    add_rank(&own, rank, claim, ++accounts_of(claim)->last_mark);
    for (size_t i = 1; i < MAX_DEVICES; i++)
        home = own.bytes[i] > own.bytes[home] ? i : home;
    *size = own.bytes[home];
    return home;
}

/* A rank that has nothing yet may be on any card that the others are not on. */
static void add_growth(demand *demand, const tenant_group *group, const claim *claim) {
    const ledger *ledger = &accounts_of(claim)->ledger;
    uint64_t largest = 0, size = 0, homes = 0;
    size_t model = 0;
    bool has_stranger = false;
    EACH_RANK(rank, group) {
        size_t home = home_of(rank, claim, &size);
        homes |= size ? (uint64_t)1 << home : 0;
        model = size > largest ? home : model;
        largest = MAX(largest, size);
    }
    bool is_on_host = ledger->pools[model].facts.on_host;
    EACH_RANK(rank, group) {
        size_t home = home_of(rank, claim, &size);
        has_stranger |= !size && !is_on_host;
        if (size || is_on_host)
            demand->bytes[size ? home : model] += largest - size;
    }
    for (size_t i = 0; has_stranger && i < ledger->pool_count; i++)
        if (!(homes >> i & 1) && !ledger->pools[i].facts.on_host)
            demand->bytes[i] += MIN(largest, ledger->pools[i].capacity);
}

static void add_ranks(demand *demand, const tenant_group *group, const claim *claim,
                      uint64_t mark) {
    EACH_RANK(rank, group)
        add_rank(demand, rank, claim, mark);
}

/* What the claim's job could have of each pool, if everything that can sleep did. */
static demand find_room(const claim *claim) {
    accounts *accounts = accounts_of(claim);
    const payers *payers = &claim->group->tenant->job->payers;
    uint64_t mark = ++accounts->last_mark;
    demand room = {0};
    const tenant_group *group = NULL;
    const tenant_hold *hold = NULL;
    LIST_FOREACH(group, &accounts->turn_takers, taker_link) {
        LIST_FOREACH(hold, &group->holds, link) {
            if (hold->asleep || !hold_can_sleep(hold) || hold->extent->tallied_in == mark)
                continue;
            hold->extent->tallied_in = mark;
            room.bytes[hold->pool->index] += hold->extent->bytes;
        }
    }
    for (size_t i = 0; i < accounts->ledger.pool_count; i++) {
        const pool *pool = &accounts->ledger.pools[i];
        const extent *dormant = NULL;
        const tenant *tenant = NULL;
        TAILQ_FOREACH(dormant, &pool->dormant, dormant_link)
            room.bytes[i] += dormant->bytes;
        TAILQ_FOREACH(tenant, &accounts->tenants, link)
            room.bytes[i] += tenant_spare(tenant, pool, NULL);
        uint64_t fixed = pool->used - MIN(room.bytes[i], pool->used);
        room.bytes[i] = pool->capacity - MIN(fixed, pool->capacity);
        room.bytes[i] = MIN(room.bytes[i], MIN(account_quota(payers->user, pool),
                                               account_quota(payers->listener, pool)));
    }
    return room;
}

static bool fits_alone(const demand *own, const demand *room, const claim *claim) {
    const ledger *ledger = &accounts_of(claim)->ledger;
    const account *job = claim->group->tenant->job->payers.job;
    for (size_t i = 0; i < ledger->pool_count; i++)
        if (own->bytes[i] > MIN(room->bytes[i], account_quota(job, &ledger->pools[i])))
            return false;
    return true;
}

bool ranks_go_together(const claim *claim) {
    if (!group_has_ranks(claim->group))
        return false;
    demand own = {0}, room = find_room(claim);
    add_ranks(&own, claim->group, claim, ++accounts_of(claim)->last_mark);
    return fits_alone(&own, &room, claim);
}

static bool waits_inside(const tenant_group *rank, const claim *claim, instant now) {
    const waiter *each = NULL;
    TAILQ_FOREACH(each, &claim->admission->waiters, link)
        if (each->claim.group == rank && each->claim.inside && !waiter_is_silent(each, now))
            return true;
    return false;
}

/* Whether the group is the first found of the ranks of other processes, and the claim could wait
 * for their turn. It cannot if each waits inside a turn; room.c then sees who must be refused. */
static bool is_another(tenant_group *group, const claim *claim, uint64_t pass, instant now) {
    if (group->counted_in == pass || !group_is_in_turn(group) || !group_has_ranks(group) ||
        ranks_share_a_process(group, claim->group))
        return false;
    bool is_stalled = false;
    EACH_RANK(rank, group) {
        rank->counted_in = pass;
        is_stalled |= claim->inside && waits_inside(rank, claim, now);
    }
    return !is_stalled;
}

static bool is_growing(const tenant_group *group, instant now) {
    EACH_RANK(rank, group)
        if (rank->grew_at && now - rank->grew_at < GROWING_TIME)
            return true;
    return false;
}

static demand demand_of(const tenant_group *group, const claim *claim, bool grows) {
    demand found = {0};
    add_ranks(&found, group, claim, ++accounts_of(claim)->last_mark);
    if (grows)
        add_growth(&found, group, claim);
    return found;
}

/* Segments that several jobs share count once. */
static demand demand_of_all(const claim *claim, bool grows, instant now) {
    accounts *accounts = accounts_of(claim);
    uint64_t pass = ++accounts->last_mark, mark = ++accounts->last_mark;
    demand all = {0};
    tenant_group *each = NULL;
    add_ranks(&all, claim->group, claim, mark);
    LIST_FOREACH(each, &accounts->turn_takers, taker_link)
        if (is_another(each, claim, pass, now))
            add_ranks(&all, each, claim, mark);
    if (!grows)
        return all;
    pass = ++accounts->last_mark;
    add_growth(&all, claim->group, claim);
    LIST_FOREACH(each, &accounts->turn_takers, taker_link)
        if (is_another(each, claim, pass, now) && is_growing(each, now))
            add_growth(&all, each, claim);
    return all;
}

static uint64_t pools_of(const demand *demand) {
    uint64_t pools = 0;
    for (size_t i = 0; i < MAX_DEVICES; i++)
        pools |= (uint64_t)(demand->bytes[i] > 0) << i;
    return pools;
}

static bool has_other_job(const claim *claim, instant now) {
    uint64_t pass = ++accounts_of(claim)->last_mark;
    tenant_group *each = LIST_FIRST(&accounts_of(claim)->turn_takers);
    while (each && !is_another(each, claim, pass, now))
        each = LIST_NEXT(each, taker_link);
    return each;
}

uint64_t ranks_find_conflicts(const claim *claim, instant now,
                              void (*found)(tenant_group *rank, void *context), void *context) {
    const tenant_group *group = claim->group;
    bool is_open = group_is_in_turn(group);
    bool begins = claim->enters && !is_open && !rank_in_turn(group);
    bool adds = !claim->enters && !claim->grows && is_open;
    if ((!begins && !adds) || !group_has_ranks(group) || !has_other_job(claim, now))
        return 0;
    bool grows = adds && now - claim->since < LONGEST_WAIT_FOR_A_GUESS;
    demand room = find_room(claim), own = demand_of(group, claim, grows);
    if (grows && !fits_alone(&own, &room, claim))
        own = demand_of(group, claim, grows = false);
    if (!fits_alone(&own, &room, claim))
        return 0;
    demand all = demand_of_all(claim, grows, now);
    uint64_t short_pools = 0, pass = ++accounts_of(claim)->last_mark, conflicts = 0;
    for (size_t i = 0; i < MAX_DEVICES; i++)
        short_pools |= (uint64_t)(own.bytes[i] && all.bytes[i] > room.bytes[i]) << i;
    tenant_group *each = NULL;
    LIST_FOREACH(each, &accounts_of(claim)->turn_takers, taker_link) {
        if (!short_pools || !is_another(each, claim, pass, now))
            continue;
        demand theirs = demand_of(each, claim, grows && is_growing(each, now));
        conflicts |= pools_of(&theirs) & short_pools;
        if (pools_of(&theirs) & short_pools)
            found(each, context);
    }
    return conflicts;
}
