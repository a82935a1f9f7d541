/* The geometry of a launch, and of its pieces. Work-groups are counted in the order of their ids,
 * the first dimension fastest. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct range {
    size_t offset[3], size[3], local[3]; /* an unused dimension has 0, 1 and 1 */
} range;

uint64_t range_items(const range *range);
uint64_t range_groups(const range *range);

/* Whether its groups are all alike, and its ids fit in 31 bits. */
bool range_is_regular(const range *range);

/* Fills in a local size, for a kernel that cannot tell what it is. */
void range_choose_local(range *range, size_t largest_group, const size_t largest[3]);

/* The largest box of at most `wanted` groups that begins with group `first`. */
range range_piece(const range *whole, uint64_t first, uint64_t wanted);
