/* Which elastic buffers shrink for a claim, and how far. None goes below its minimum.
 *
 * A group's `part` is what its buffers have above their minimums, and its `offer` is how much of
 * that the claim may have. That is all of it, for a group that is less important or idle. From an
 * equal, a buffer that grows gets only as much as leaves the two parts equal. A more important
 * group offers nothing, unless the claim could put it to sleep instead. */
#pragma once

#include "daemon/admission/plan.h"

/* Sets each group's part and offer under the limit, and gives the sum of the offers. */
uint64_t offers_count(const claim *claim, const limit *limit, instant now, bool only_prompt);

/* These plan ceilings, and use up the offers. The first takes from idle groups first, then from the
 * least important, and levels the parts of equals. The second takes a whole offer, and gives it. */
void offers_take(plan *plan, const claim *claim, const limit *limit, uint64_t bytes);
uint64_t offers_take_from(plan *plan, tenant_group *group, const limit *limit);

uint64_t group_part_in(const tenant_group *group, const pool *pool);
/* Whether the waiter has asked the growing group to shrink in that same pool. */
bool growth_is_capped_by(const claim *growth, const claim *waiting);
