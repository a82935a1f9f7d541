#include "preempt/rewrite/range.h"

#include "base/util.h"

#define USUAL_GROUP 256

uint64_t range_items(const range *range) {
    uint64_t items = 1;
    for (int i = 0; i < 3; i++)
        if (__builtin_mul_overflow(items, range->size[i], &items))
            return UINT64_MAX;
    return items;
}

uint64_t range_groups(const range *range) {
    return range_items(range) / (range->local[0] * range->local[1] * range->local[2]);
}

bool range_is_regular(const range *range) {
    for (int i = 0; i < 3; i++)
        if (!range->size[i] || !range->local[i] || range->size[i] % range->local[i] ||
            !range_fits(range->offset[i], range->size[i], INT32_MAX))
            return false;
    return range_items(range) != UINT64_MAX;
}

void range_choose_local(range *range, size_t largest_group, const size_t largest[3]) {
    size_t room = MIN(largest_group, USUAL_GROUP);
    for (int i = 0; i < 3; i++) {
        size_t length = MAX(MIN(room, largest[i]), 1);
        while (range->size[i] % length)
            length--;
        range->local[i] = length;
        room /= length;
    }
}

range range_piece(const range *whole, uint64_t first, uint64_t wanted) {
    range piece = *whole;
    bool spans = true; /* all of each dimension so far */
    for (int i = 0; i < 3; i++) {
        uint64_t groups = whole->size[i] / whole->local[i], at = first % groups;
        uint64_t taken = spans ? MIN(MAX(wanted, 1), groups - at) : 1;
        piece.offset[i] += at * whole->local[i];
        piece.size[i] = taken * whole->local[i];
        spans &= taken == groups;
        first /= groups;
        wanted /= groups;
    }
    return piece;
}
