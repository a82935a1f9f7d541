#include "daemon/admission/shrinking.h"

#include "daemon/accounts/elastic.h"
#include "daemon/accounts/ranks.h"
#include "daemon/admission/orders.h"

#define EACH_OFFER(each, claim)                                                                    \
    for (tenant_group * (each) = LIST_FIRST(&(claim)->group->tenant->accounts->elastic_groups);    \
         (each); (each) = LIST_NEXT(each, elastic_link))

uint64_t group_part_in(const tenant_group *group, const pool *pool) {
    uint64_t part = 0;
    EACH_ELASTIC(each, group)
        part += each->hold->pool == pool ? elastic_excess(each) : 0;
    return part;
}

bool growth_is_capped_by(const claim *growth, const claim *waiting) {
    EACH_ELASTIC(each, growth->group)
        if (each->ceiling != NO_CEILING && each->asked_by == waiting->since &&
            growth->need[each->hold->pool->index])
            return true;
    return false;
}

static bool is_idle(const tenant_group *group, const claim *claim) {
    return group->takes_turns && !group_is_in_turn(group) && group != claim->group;
}

/* The part that the group keeps. */
static uint64_t floor_of(const tenant_group *group, const claim *claim, instant now) {
    int order = group_compare_priority(group, claim->group);
    bool idle = is_idle(group, claim);
    if ((group == claim->group && claim->resizes) ||
        order_stands(&group->order, ORDER_SLEEP, now) ||
        (order > 0 && !(idle && (claim->enters || claim->inside))))
        return UINT64_MAX;
    return claim->grows && !order && !idle ? claim->part : 0;
}

/* In the claim's own process, the thread that would shrink a buffer may be the one that waits. So a
 * slow one there is no reason to wait. */
uint64_t offers_count(const claim *claim, const limit *limit, instant now, bool only_prompt) {
    uint64_t sum = 0;
    EACH_OFFER(group, claim) {
        bool is_choosy = only_prompt || group->tenant == claim->group->tenant;
        uint64_t loose = 0;
        group->part = 0;
        EACH_ELASTIC(each, group) {
            uint64_t excess = limit_covers(limit, each->hold->extent) ? elastic_excess(each) : 0;
            group->part += excess;
            loose += !is_choosy || elastic_is_prompt(each, now) ? excess : 0;
        }
        group->offer = MIN(loose, group->part - MIN(group->part, floor_of(group, claim, now)));
        sum += group->offer;
    }
    return sum;
}

/* From the prompt buffers first. Whoever is slow stays the obstacle. */
static void take(plan *plan, tenant_group *group, const limit *limit, uint64_t bytes) {
    group->offer = 0;
    for (int prompt = 1; prompt >= 0; prompt--) {
        EACH_ELASTIC(each, group) {
            const extent *extent = each->hold->extent;
            uint64_t taken = limit_covers(limit, extent) ? MIN(bytes, elastic_excess(each)) : 0;
            if (!taken || elastic_is_prompt(each, plan->now) != prompt)
                continue;
            plan_add(plan, (step){STEP_SHRINK, .elastic = each, .ceiling = extent->bytes - taken});
            bytes -= taken;
            if (plan->obstacle.kind != OBSTACLE_NOT_SHRINKING)
                plan->obstacle = (obstacle){prompt ? OBSTACLE_SHRINKING : OBSTACLE_NOT_SHRINKING,
                                            group->tenant, group};
        }
    }
}

uint64_t offers_take_from(plan *plan, tenant_group *group, const limit *limit) {
    uint64_t offer = group->offer;
    take(plan, group, limit, offer);
    return offer;
}

/* Negative if `a` gives before `b`. */
static int compare_givers(const tenant_group *a, const tenant_group *b, const claim *claim) {
    return is_idle(b, claim) - is_idle(a, claim) ?: group_compare_priority(a, b);
}

static uint64_t gift_at(const tenant_group *group, uint64_t level) {
    return MIN(group->offer, group->part - MIN(group->part, level));
}

/* What the group and its peers would give, if none kept more than `level`. */
static uint64_t gifts_at(const tenant_group *first, const claim *claim, uint64_t level) {
    uint64_t sum = 0;
    EACH_OFFER(each, claim)
        sum += compare_givers(each, first, claim) ? 0 : gift_at(each, level);
    return sum;
}

/* The highest level at which they give enough, or else 0. */
static uint64_t find_level(const tenant_group *first, const claim *claim, uint64_t bytes) {
    uint64_t level = 0;
    for (uint64_t bit = LARGEST_EXTENT; bit; bit /= 2)
        level += gifts_at(first, claim, level + bit) >= bytes ? bit : 0;
    return level;
}

void offers_take(plan *plan, const claim *claim, const limit *limit, uint64_t bytes) {
    while (bytes) {
        const tenant_group *first = NULL;
        EACH_OFFER(each, claim)
            first =
                each->offer && (!first || compare_givers(each, first, claim) < 0) ? each : first;
        if (!first)
            return;
        uint64_t level = find_level(first, claim, bytes);
        bytes -= MIN(bytes, gifts_at(first, claim, level));
        EACH_OFFER(each, claim)
            if (compare_givers(each, first, claim) == 0)
                take(plan, each, limit, gift_at(each, level));
    }
}
