/* Broadcast, collect and all-to-all. */
#include "shmem/collectives/group.h"

#include <stdlib.h>

/* Down a binomial tree from the root's machine. A leader first says that it has entered. */
static void broadcast_among_leaders(const group *group, void *dest, const void *origin, size_t size,
                                    int root) {
    const circle *leaders = &group->layout->leaders;
    steps *words = &group->area->leaders;
    int place = (leaders->me - group->layout->leader_of[root] + leaders->size) % leaders->size;
    int step = place ? __builtin_ctz((unsigned)place) : STEPS;
    if (place) {
        group_signal(group, &words->ahead[step], circle_pe(leaders, -(1 << step)));
        group_await(group, &words->behind[step], 1);
    }
    while (step--) {
        if (place + (1 << step) >= leaders->size)
            continue;
        group_await(group, &words->ahead[step], 1);
        group_send(group, dest, place ? dest : origin, size, &words->behind[step],
                   circle_pe(leaders, 1 << step));
    }
}

void group_broadcast(const group *group, void *dest, const void *source, size_t size, int root,
                     bool to_root) {
    const layout *layout = group->layout;
    if (root < 0 || root >= layout->all.size)
        die(group->call, "the root is %d, but there are %d PEs in the call", root,
            layout->all.size);
    if (!size)
        return;
    locate(group->call, dest, size, world.me);
    int root_pe = layout->all.pes[root];
    const char *origin =
        is_neighbour(root_pe) ? locate_source(group->call, source, size, root_pe) : NULL;
    sync_machine(group);
    if (layout->leaders.me >= 0)
        broadcast_among_leaders(group, dest, origin, size, root);
    if (!origin) {
        spread_on_machine(group, dest, size);
        return;
    }
    if ((to_root || root_pe != world.me) && dest != origin)
        memmove(dest, origin, size);
    sync_machine(group);
}

uint64_t *group_gather(const group *group, const uint64_t *own, size_t count) {
    const circle *all = &group->layout->all;
    size_t total = (size_t)all->size * count;
    uint64_t *words = require_memory(group->call, total + 1, sizeof *words);
    memcpy(words + (size_t)all->me * count, own, count * sizeof *own);
    for (size_t i = 0; i < total; i += SCRATCH_WORDS)
        group_unite(group, words + i, MIN(total - i, SCRATCH_WORDS));
    return words;
}

/* Where each member's bytes go, and at the end the total. */
static uint64_t *find_offsets(const group *group, uint64_t size, bool fixed) {
    size_t count = (size_t)group->layout->all.size;
    uint64_t *offsets = fixed ? require_memory(group->call, count + 1, sizeof *offsets)
                              : group_gather(group, &size, 1);
    for (uint64_t i = 0, total = 0; i <= count; i++) {
        uint64_t own = fixed ? size : offsets[i];
        offsets[i] = total;
        total += own;
    }
    return offsets;
}

/* Before step k, a leader has the bytes of its machine and the 2^k - 1 after it. */
static void collect_among_leaders(const group *group, char *dest, const uint64_t *offsets) {
    const layout *layout = group->layout;
    const circle *leaders = &layout->leaders;
    sync_leaders(group);
    for (int step = 0, far = 1; far < leaders->size; step++, far *= 2) {
        int target = circle_pe(leaders, -far), machines = MIN(far, leaders->size - far);
        for (int i = 0, first = 0; i <= layout->all.size; i++) {
            if (i < layout->all.size &&
                (layout->leader_of[i] - leaders->me + leaders->size) % leaders->size < machines)
                continue;
            put_bytes(group->call, &internal_context, dest + offsets[first], dest + offsets[first],
                      offsets[i] - offsets[first], target, false);
            first = i + 1;
        }
        context_fence(group->call, &internal_context);
        group_signal(group, &group->area->leaders.ahead[step], target);
        group_await(group, &group->area->leaders.ahead[step], 1);
    }
    context_quiet(group->call, &internal_context);
}

void group_collect(const group *group, void *dest, const void *source, size_t size, bool fixed) {
    const layout *layout = group->layout;
    const circle *all = &layout->all;
    if (size)
        locate_source(group->call, source, size, world.me);
    uint64_t *offsets = find_offsets(group, size, fixed);
    if (!offsets[all->size]) {
        free(offsets);
        return;
    }
    char *into = locate(group->call, dest, offsets[all->size], world.me);
    bool gathers = layout->leaders.size == 1 || layout->leaders.me >= 0;
    sync_machine(group);
    for (int i = 0; gathers && i < all->size; i++)
        if (is_neighbour(all->pes[i]))
            get_bytes(group->call, &internal_context, into + offsets[i], source,
                      offsets[i + 1] - offsets[i], all->pes[i], true);
    if (layout->leaders.size == 1) {
        sync_machine(group);
    } else {
        if (gathers)
            collect_among_leaders(group, dest, offsets);
        spread_on_machine(group, dest, offsets[all->size]);
    }
    free(offsets);
}

void group_alltoall(const group *group, void *dest, const void *source, ptrdiff_t dst,
                    ptrdiff_t sst, size_t count, size_t width) {
    const circle *all = &group->layout->all;
    if (dst < 1 || sst < 1)
        die(group->call, "the strides are %td and %td, but must be at least 1", dst, sst);
    if (!count)
        return;
    size_t total = bytes_of(count, (size_t)all->size), size = 0;
    dst = (ptrdiff_t)MIN(bytes_of((size_t)dst, width), PTRDIFF_MAX);
    sst = (ptrdiff_t)MIN(bytes_of((size_t)sst, width), PTRDIFF_MAX);
    extent_of(dest, width, total, dst, &size);
    locate(group->call, dest, size, world.me);
    extent_of((char *)source, width, total, sst, &size);
    locate_source(group->call, source, size, world.me);
    bool dense = (size_t)dst == width && (size_t)sst == width;
    movement what = {.remote = (char *)source + (size_t)all->me * count * (size_t)sst,
                     .block = dense ? count * width : width,
                     .count = dense ? 1 : count,
                     .local_stride = dst,
                     .remote_stride = sst};
    group_sync(group);
    for (int far = 0; far < all->size; far++) {
        int member = (all->me + far) % all->size;
        what.local = (char *)dest + (size_t)member * count * (size_t)dst;
        move_blocks(group->call, &internal_context, &what, all->pes[member], false);
    }
    context_quiet(group->call, &internal_context);
    group_sync(group);
}
