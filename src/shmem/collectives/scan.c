/* Prefix sums. They follow the members' order, so between machines they go by runs. */
#include "shmem/collectives/group.h"

#include <stdalign.h>
#include <stdlib.h>

#define BLOCK (4 * KIB)

typedef struct scan {
    const group *group;
    char *dest;
    const char *source;
    size_t size;
    operation sum;
    bool inclusive;
} scan;

static void add(const scan *it, void *into, const void *left, const void *right, size_t size) {
    it->sum.apply(into, left, right, size / it->sum.width);
}

/* Some bytes of this PE's run, up to the member `last`. `total` may be NULL. */
static void scan_run(const scan *it, int last, size_t start, size_t end, char *total) {
    const char *call = it->group->call;
    const layout *layout = it->group->layout;
    alignas(64) char sum[BLOCK], own[BLOCK];
    for (size_t at = start; at < end; at += BLOCK) {
        size_t length = MIN(BLOCK, end - at);
        memset(sum, 0, length);
        for (int i = layout->run_start; i <= last; i++) {
            char *dest = locate(call, it->dest + at, length, layout->all.pes[i]);
            memcpy(own, locate_source(call, it->source + at, length, layout->all.pes[i]), length);
            if (!it->inclusive)
                memcpy(dest, sum, length);
            add(it, sum, sum, own, length);
            if (it->inclusive)
                memcpy(dest, sum, length);
        }
        if (total)
            memcpy(total + at, sum, length);
    }
}

/* Each tail's `dest` has its run's total, and after step k that of 2^(k+1) runs. */
static void sum_earlier_runs(const scan *it, char *earlier, char *theirs) {
    const group *group = it->group;
    const circle *tails = &group->layout->tails;
    steps *words = &group->area->tails;
    for (int step = 0, far = 1; far < tails->size; step++, far *= 2) {
        bool gives = tails->me + far < tails->size, takes = tails->me >= far;
        if (gives)
            group_signal(group, &words->behind[step], circle_pe(tails, far));
        if (takes) {
            group_await(group, &words->behind[step], 1);
            get_bytes(group->call, &internal_context, theirs, it->dest, it->size,
                      circle_pe(tails, -far), true);
            group_signal(group, &words->ahead[step], circle_pe(tails, -far));
        }
        if (gives)
            group_await(group, &words->ahead[step], 1);
        if (takes) {
            add(it, it->dest, theirs, it->dest, it->size);
            add(it, earlier, theirs, earlier, it->size);
        }
    }
}

static void scan_as_tail(const scan *it) {
    const layout *layout = it->group->layout;
    char *earlier = require_memory(it->group->call, 3, it->size);
    char *theirs = earlier + it->size, *own = theirs + it->size;
    scan_run(it, layout->all.me, 0, it->size, theirs);
    memcpy(own, it->dest, it->size);
    memcpy(it->dest, theirs, it->size);
    sum_earlier_runs(it, earlier, theirs);
    memcpy(it->dest, own, it->size);
    for (int i = layout->run_start; i <= layout->all.me; i++) {
        char *dest = locate(it->group->call, it->dest, it->size, layout->all.pes[i]);
        add(it, dest, earlier, dest, it->size);
    }
    free(earlier);
}

void group_scan(const group *group, void *dest, const void *source, size_t count, operation sum,
                bool inclusive) {
    const layout *layout = group->layout;
    scan it = {group, dest, source, bytes_of(count, sum.width), sum, inclusive};
    if (!it.size)
        return;
    locate(group->call, dest, it.size, world.me);
    locate_source(group->call, source, it.size, world.me);
    sync_machine(group);
    if (layout->tails.size == 1) {
        size_t start = 0, end = 0;
        slice_of(&layout->all, it.size, &start, &end);
        scan_run(&it, layout->all.size - 1, start, end, NULL);
    } else if (layout->tails.me >= 0) {
        scan_as_tail(&it);
    }
    sync_machine(group);
}
