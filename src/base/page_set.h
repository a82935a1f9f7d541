/* Which pages of an elastic buffer are committed, as a bit for each. One thread changes the bits at
 * a time, and any thread or process may read them. Changes are released and reads acquire, so a
 * page that is found committed has its memory. */
#pragma once

#include "base/util.h"

#include <carpool.h>
#include <stdatomic.h>

#define MAX_PAGES ((uint64_t)1 << 24)

typedef struct page_set {
    _Atomic uint64_t *bits; /* NULL for memory that is not elastic, which has every page */
    uint64_t page_size;
    uint64_t lead; /* added to each offset, for a view of part of the buffer */
} page_set;

/* Whole pages, as bytes from the buffer's start, in order and apart. Free `all`. */
typedef struct page_runs {
    carpool_range *all;
    size_t count, capacity;
    uint64_t size;
} page_runs;

/* The size of the bits for a buffer of this size. */
static inline uint64_t page_set_size(uint64_t size, uint64_t page_size) {
    return (size / page_size / 64 + 1) * sizeof(uint64_t);
}

bool page_set_has_all(const page_set *set, uint64_t offset, uint64_t size);

static inline bool page_set_covers(const page_set *set, uint64_t offset, uint64_t size) {
    return !set->bits || page_set_has_all(set, offset, size);
}

/* The rest are for a whole buffer. This lists the pages that the ranges touch, and that are
 * committed or not as given. It leaves the list empty if it fails. */
int page_set_select(const page_set *set, const carpool_range *ranges, size_t count, bool committed,
                    page_runs *runs);
void page_set_mark(const page_set *set, const carpool_range *runs, size_t count, bool committed);
