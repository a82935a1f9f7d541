/* A job's groups of one name, each in a process of its own, are its ranks. They may wait for each
 * other inside their turns, so they have one turn between them, which lasts while any is in its
 * own.
 *
 * A rank counts its entries as rounds, and one that enters while another is in a later round takes
 * that number. So an entry is known either to follow the others, or to begin a new round. */
#pragma once

#include "daemon/accounts/accounts.h"

/* The rank after `each`, or with NULL the first. `group` itself is one. */
tenant_group *rank_next(const tenant_group *group, const tenant_group *each);

#define EACH_RANK(each, group)                                                                     \
    for (tenant_group * (each) = rank_next(group, NULL); (each); (each) = rank_next(group, each))

bool group_has_ranks(const tenant_group *group); /* besides itself */
bool group_is_rank_of(const tenant_group *one, const tenant_group *other);

/* Whether some process has a rank of each, so that their turns may be nested. */
bool ranks_share_a_process(const tenant_group *one, const tenant_group *other);

/* Of the other ranks that are in their turns, one in the latest round; or NULL. */
tenant_group *rank_in_turn(const tenant_group *group);

static inline bool group_is_in_turn(const tenant_group *group) {
    return !LIST_EMPTY(&group->turns);
}
