#include "base/page_set.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

#define WORD_BITS 64

/* The first page from `page` on that is committed or not as given, or `end`. */
static uint64_t find(const page_set *set, uint64_t page, uint64_t end, bool committed) {
    for (; page < end; page += WORD_BITS - page % WORD_BITS) {
        uint64_t word = atomic_load_explicit(&set->bits[page / WORD_BITS], memory_order_acquire);
        word = (committed ? word : ~word) >> page % WORD_BITS;
        if (word)
            return MIN(page + (uint64_t)__builtin_ctzll(word), end);
    }
    return end;
}

bool page_set_has_all(const page_set *set, uint64_t offset, uint64_t size) {
    uint64_t start = set->lead + offset, end = (start + size - 1) / set->page_size + 1;
    return !size || find(set, start / set->page_size, end, false) == end;
}

static int add_run(page_runs *runs, uint64_t offset, uint64_t size) {
    carpool_range *last = runs->count ? &runs->all[runs->count - 1] : NULL;
    runs->size += size;
    if (last && last->offset + last->size == offset) {
        last->size += size;
        return 0;
    }
    if (runs->count == runs->capacity) {
        carpool_range *grown = reallocarray(runs->all, 2 * runs->capacity + 4, sizeof *grown);
        if (!grown)
            return fail_no_memory();
        runs->all = grown;
        runs->capacity = 2 * runs->capacity + 4;
    }
    runs->all[runs->count++] = (carpool_range){offset, size};
    return 0;
}

int page_set_select(const page_set *set, const carpool_range *ranges, size_t count, bool committed,
                    page_runs *runs) {
    *runs = (page_runs){0};
    carpool_range *sorted = reallocarray(NULL, count + 1, sizeof *sorted);
    if (!sorted)
        return fail_no_memory();
    if (count)
        qsort(memcpy(sorted, ranges, count * sizeof *sorted), count, sizeof *sorted, compare_ids);
    uint64_t unit = set->page_size, page = 0;
    int status = 0;
    for (const carpool_range *each = sorted; each < sorted + count; each++) {
        uint64_t end = each->size ? round_up(each->offset + each->size, unit) / unit : 0;
        for (page = MAX(page, each->offset / unit); page < end && status == 0;) {
            uint64_t first = find(set, page, end, committed);
            page = find(set, first, end, !committed);
            status = first < page ? add_run(runs, first * unit, (page - first) * unit) : 0;
        }
    }
    free(sorted);
    if (status < 0) {
        free(runs->all);
        *runs = (page_runs){0};
    }
    return status;
}

void page_set_mark(const page_set *set, const carpool_range *runs, size_t count, bool committed) {
    for (const carpool_range *run = runs; count && run < runs + count; run++) {
        uint64_t page = run->offset / set->page_size, end = page + run->size / set->page_size;
        for (uint64_t some = 0; page < end; page += some) {
            some = MIN(end - page, WORD_BITS - page % WORD_BITS);
            uint64_t mask = UINT64_MAX >> (WORD_BITS - some) << page % WORD_BITS;
            _Atomic uint64_t *word = &set->bits[page / WORD_BITS];
            uint64_t before = atomic_load_explicit(word, memory_order_relaxed);
            atomic_store_explicit(word, committed ? before | mask : before & ~mask,
                                  memory_order_release);
        }
    }
}
