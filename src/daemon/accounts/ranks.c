#include "daemon/accounts/ranks.h"

#include <string.h>

static tenant_group *rank_in(const tenant *tenant, const tenant_group *group) {
    if (tenant == group->tenant)
        return (tenant_group *)group;
    tenant_group *each = tenant->absent ? NULL : LIST_FIRST(&tenant->groups);
    while (each && ((!each->takes_turns && !each->waiters) || strcmp(each->name, group->name) != 0))
        each = LIST_NEXT(each, link);
    return each;
}

tenant_group *rank_next(const tenant_group *group, const tenant_group *each) {
    tenant_group *found = NULL;
    for (const tenant *next = each ? LIST_NEXT(each->tenant, job_link)
                                   : LIST_FIRST(&group->tenant->job->tenants);
         next && !found; next = LIST_NEXT(next, job_link))
        found = rank_in(next, group);
    return found;
}

bool group_has_ranks(const tenant_group *group) {
    return rank_next(group, rank_next(group, NULL));
}

bool group_is_rank_of(const tenant_group *one, const tenant_group *other) {
    return one->tenant->job == other->tenant->job && rank_in(one->tenant, other) == one;
}

tenant_group *rank_in_turn(const tenant_group *group) {
    tenant_group *latest = NULL;
    EACH_RANK(each, group)
        if (each != group && group_is_in_turn(each) && (!latest || each->round > latest->round))
            latest = each;
    return latest;
}

bool ranks_share_a_process(const tenant_group *one, const tenant_group *other) {
    EACH_RANK(each, one)
        if (each->tenant->job == other->tenant->job && rank_in(each->tenant, other))
            return true;
    return false;
}
