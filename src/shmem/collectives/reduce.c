/* Reductions. Every PE gets the same bits, since each element is either combined once or in the
 * same order everywhere. */
#include "shmem/collectives/group.h"
#include "shmem/collectives/operations.h"

#include <stdalign.h>
#include <stdlib.h>

#define BLOCK (8 * KIB)  /* stays in the first cache while every source is added to it */
#define SMALL 256        /* up to this, each PE does all the work rather than a slice */
#define LARGE (32 * KIB) /* from this for each leader, the leaders take slices too */
#define MAIL_BYTES ((MAIL_WORDS - 1) * sizeof(long))
#define NETWORK_BLOCK (4 * MIB)

static void combine_machine(const group *group, char *into, const char *source, size_t size,
                            operation operation) {
    const circle *machine = &group->layout->machine;
    const char *sum = locate_source(group->call, source, size, machine->pes[0]);
    for (int i = 1; i < machine->size; i++, sum = into)
        operation.apply(into, sum, locate_source(group->call, source, size, machine->pes[i]),
                        size / operation.width);
    if (sum != into)
        memmove(into, sum, size);
}

/* The result goes to the machine's first `receivers`. */
static void reduce_machine(const group *group, char *dest, const char *source, size_t size,
                           operation operation, int receivers) {
    const circle *machine = &group->layout->machine;
    alignas(64) char block[BLOCK];
    size_t start = 0, end = 0;
    sync_machine(group);
    if (size > SMALL)
        slice_of(machine, size, &start, &end);
    else if (machine->me < receivers)
        combine_machine(group, block, source, size, operation);
    for (size_t at = start; at < end; at += BLOCK) {
        size_t length = MIN(BLOCK, end - at);
        combine_machine(group, block, source + at, length, operation);
        for (int i = 0; i < receivers; i++)
            memcpy(locate(group->call, dest + at, length, machine->pes[i]), block, length);
    }
    sync_machine(group);
    if (size <= SMALL && machine->me < receivers)
        memcpy(dest, block, size);
}

/* Acquire, pairs with the release of the PE that fills or empties it. */
static void await_mailbox(const group *group, const long *box, bool full) {
    for (spin_wait wait = {0}; __atomic_load_n(box, __ATOMIC_ACQUIRE) != full;)
        group_wait_step(group, &wait);
}

/* A few PEs on one machine need no sync: each posts its value to all the others. A mailbox's first
 * word says that it is full. */
static void reduce_by_mail(const group *group, void *dest, const void *source, size_t size,
                           operation operation) {
    const circle *machine = &group->layout->machine;
    long(*boxes)[MAIL_WORDS] = group->area->mail;
    alignas(16) long own[MAIL_WORDS] = {0}, sum[MAIL_WORDS], theirs[MAIL_WORDS];
    memcpy(own, source, size);
    for (int far = 1; far < machine->size; far++) {
        long *box =
            (long *)locate(group->call, boxes[machine->me], sizeof *boxes, circle_pe(machine, far));
        if (__atomic_fetch_or(box, 0, __ATOMIC_ACQUIRE)) /* which takes the line in one trip */
            await_mailbox(group, box, false);
        memcpy(box + 1, own, MAIL_BYTES);
        __atomic_store_n(box, true, __ATOMIC_RELEASE);
    }
    for (int i = 0; i < machine->size; i++) {
        if (i != machine->me)
            await_mailbox(group, boxes[i], true);
        memcpy(i ? theirs : sum, i == machine->me ? own : boxes[i] + 1, MAIL_BYTES);
        if (i)
            operation.apply(sum, sum, theirs, size / operation.width);
        if (i != machine->me) {
            memset(boxes[i] + 1, 0, MAIL_BYTES);
            __atomic_store_n(boxes[i], false, __ATOMIC_RELEASE);
        }
    }
    memcpy(dest, sum, size);
}

/* Up a binomial tree and down again. The first release sends what is small up in the mail. */
static void reduce_by_tree(const group *group, char *dest, size_t size, operation operation) {
    const circle *leaders = &group->layout->leaders;
    sync_area *area = group->area;
    bool mailed = world.has_first_release && size <= sizeof area->mail[0];
    char *theirs = require_memory(group->call, size, 1);
    int step = 0;
    for (; 1 << step < leaders->size && !(leaders->me >> step & 1); step++) {
        if (leaders->me + (1 << step) >= leaders->size)
            continue;
        group_await(group, &area->leaders.ahead[step], 1);
        if (mailed) {
            memcpy(theirs, area->mail[step], size);
            memset(area->mail[step], 0, size);
        } else {
            get_bytes(group->call, &internal_context, theirs, dest, size,
                      circle_pe(leaders, 1 << step), true);
        }
        operation.apply(dest, dest, theirs, size / operation.width);
    }
    free(theirs);
    if (leaders->me) {
        group_send(group, area->mail[step], dest, mailed ? size : 0, &area->leaders.ahead[step],
                   circle_pe(leaders, -(1 << step)));
        group_await(group, &area->leaders.behind[step], 1);
    }
    while (step--)
        if (leaders->me + (1 << step) < leaders->size)
            group_send(group, dest, dest, size, &area->leaders.behind[step],
                       circle_pe(leaders, 1 << step));
}

/* Of this leader's slice. `theirs` has room for as much from each other leader. The next one's
 * lands in `dest`, if that is free. A short block is passed on piece by piece, while it is in the
 * cache. */
static void reduce_block(const group *group, char *dest, const char *source, size_t size,
                         operation operation, char *theirs) {
    const circle *leaders = &group->layout->leaders;
    char *next = dest == source ? theirs : dest;
    for (int far = 1; far < leaders->size; far++)
        get_bytes(group->call, &internal_context,
                  far == 1 ? next : theirs + (size_t)(far - 1) * size, source, size,
                  circle_pe(leaders, far), false);
    context_quiet(group->call, &internal_context);
    size_t piece = size <= LARGEST_BUNDLED ? BUNDLE_PIECE : size;
    for (size_t at = 0; at < size; at += piece) {
        size_t length = MIN(piece, size - at), count = length / operation.width;
        operation.apply(dest + at, source + at, next + at, count);
        for (int far = 2; far < leaders->size; far++)
            operation.apply(dest + at, dest + at, theirs + (size_t)(far - 1) * size + at, count);
        for (int far = 1; far < leaders->size; far++)
            put_bytes(group->call, &internal_context, dest + at, dest + at, length,
                      circle_pe(leaders, far), false);
    }
}

/* Each leader then moves twice the array, however many there are. Another's signal says that its
 * slice is here, and that it has done with this one's source. */
static void reduce_by_slices(const group *group, char *dest, const char *source, size_t size,
                             operation operation) {
    const circle *leaders = &group->layout->leaders;
    size_t start = 0, end = 0, others = (size_t)leaders->size - 1;
    slice_of(leaders, size, &start, &end);
    size_t block = MIN(round_up(NETWORK_BLOCK / others, 64), end - start);
    char *theirs = malloc(MAX(block * others, 1));
    if (!theirs)
        die(group->call, "the process is out of memory");
    sync_leaders(group);
    for (size_t at = start; at < end; at += block)
        reduce_block(group, dest + at, source + at, MIN(block, end - at), operation, theirs);
    free(theirs);
    if (world.has_first_release) {
        context_quiet(group->call, &internal_context);
        sync_leaders(group);
        return;
    }
    context_fence(group->call, &internal_context);
    for (int far = 1; far < leaders->size; far++)
        group_signal(group, &group->area->slices, circle_pe(leaders, far));
    group_await(group, &group->area->slices, leaders->size - 1);
}

static void reduce_among_machines(const group *group, char *dest, const char *source, size_t size,
                                  operation operation) {
    const circle *leaders = &group->layout->leaders;
    bool is_large = size / (size_t)leaders->size >= LARGE;
    if (!is_large || leaders->size < group->layout->all.size || world.has_first_release) {
        reduce_machine(group, dest, source, size, operation, 1);
        source = dest;
    }
    if (leaders->me >= 0 && is_large)
        reduce_by_slices(group, dest, source, size, operation);
    else if (leaders->me >= 0 && size <= doubling_limit(leaders) && !world.has_first_release)
        reduce_by_doubling(group, dest, size, operation);
    else if (leaders->me >= 0)
        reduce_by_tree(group, dest, size, operation);
    spread_on_machine(group, dest, size);
}

void group_reduce(const group *group, void *dest, const void *source, size_t count,
                  operation operation) {
    const layout *layout = group->layout;
    size_t size = bytes_of(count, operation.width);
    if (!size)
        return;
    locate(group->call, dest, size, world.me);
    locate_source(group->call, source, size, world.me);
    if (layout->leaders.size > 1)
        reduce_among_machines(group, dest, source, size, operation);
    else if (size <= MAIL_BYTES && layout->all.size <= LOCAL_RADIX)
        reduce_by_mail(group, dest, source, size, operation);
    else
        reduce_machine(group, dest, source, size, operation, layout->machine.size);
}

static void reduce_words(const group *group, uint64_t *words, size_t count,
                         void (*apply)(void *, const void *, const void *, size_t)) {
    long *scratch = group->area->scratch;
    memcpy(scratch, words, count * sizeof *words);
    group_reduce(group, scratch, scratch, count, (operation){apply, sizeof *words});
    memcpy(words, scratch, count * sizeof *words);
    memset(scratch, 0, count * sizeof *words);
}

void group_unite(const group *group, uint64_t *words, size_t count) {
    reduce_words(group, words, count, apply_uint64_or);
}

uint64_t group_largest(const group *group, uint64_t value) {
    reduce_words(group, &value, 1, apply_uint64_max);
    return value;
}
