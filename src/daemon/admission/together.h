/* Keeping jobs of several ranks from each holding a part of what another needs. Such a job begins
 * its turn, or grows in it, only if all its ranks fit beside all those of the others that are in
 * theirs. Then each rank can get its room by the usual means, since what else is in the way ends by
 * itself.
 *
 * Ranks that do not fit together even alone take turns with each other, as unrelated groups do. */
#pragma once

#include "daemon/admission/plan.h"

/* Whether the claim's group has other ranks, and they all fit at once. */
bool ranks_go_together(const claim *claim);

/* The pools, a bit each, in which the claim must wait for other jobs' ranks. `found` is called with
 * a rank in its turn of each such job. */
uint64_t ranks_find_conflicts(const claim *claim, instant now,
                              void (*found)(tenant_group *rank, void *context), void *context);
