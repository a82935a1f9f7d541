/* The shared memory through which device time is scheduled. Each user has a board for each device,
 * on which each of that user's intercepted processes has a seat: seat i is page i + 1.
 *
 * Whoever changes what the other side decides on then rings it: the tenant with a byte on the
 * seat's socket, the daemon through `rings`. Those system calls order the words, so they are all
 * relaxed, but for `allocated`. The daemon trusts nothing that it reads here. New fields go at the
 * end. */
#pragma once

#include "base/wait.h"

/* For words whose order does not matter. */
#define READ(word) atomic_load_explicit(&(word), memory_order_relaxed)
#define WRITE(word, value) atomic_store_explicit(&(word), value, memory_order_relaxed)

#define BOARD_SEATS 1023
#define REASON_CAPACITY 256

/* A busy tenant beats this often, and one that is held also rings. */
#define HEARTBEAT (100 * MILLISECOND)

typedef enum preempt_level {
    LEVEL_NONE,
    LEVEL_GATE,
    LEVEL_SLICE,
    LEVEL_GUARD,
} preempt_level;

static inline const char *level_name(uint32_t level) {
    static const char *const names[] = {"none", "gate", "slice", "guard"};
    return names[level <= LEVEL_GUARD ? level : LEVEL_NONE];
}

typedef enum seat_mode {
    SEAT_ALONE,   /* it has no rival */
    SEAT_WATCHED, /* others wait for it, so it must say exactly when it is busy */
    SEAT_GATED,   /* it may be held */
} seat_mode;

typedef struct seat {
    /* The daemon's words. A tenant that becomes busy also clears `open` for those that it outranks,
     * to save them the daemon's waking; and one that gets no answers sets its own. */
    _Atomic uint32_t open; /* first, where guarded kernels read it */
    _Atomic uint32_t mode;
    _Atomic int32_t priority;
    _Atomic uint32_t has_quota;
    _Atomic uint32_t rings; /* a futex */
    _Atomic uint32_t answers;
    _Atomic uint32_t rivals_idle; /* no job that it outranks is busy; an older daemon leaves it 0 */
    char apart[100];

    /* The tenant's. */
    _Atomic uint32_t busy;    /* it has work that is ready, or had within the linger */
    _Atomic uint32_t running; /* some of that is on the device */
    _Atomic uint32_t beats;
    _Atomic uint32_t level;
    _Atomic uint64_t time; /* nanoseconds of running */
    _Atomic uint64_t preemptions;
    /* Bytes from the vendor's allocator. Sequentially consistent with `has_quota`, so that either
     * the tenant sees a new quota or the daemon sees the allocation. */
    _Atomic uint64_t allocated;
    char reason[REASON_CAPACITY]; /* why the level is coarser than asked */
    _Atomic uint64_t job;         /* the same for the seats of one; see client_count_joint() */
    _Atomic uint64_t joint_launches;
    _Atomic uint32_t pauses; /* goes up when a guarded kernel sleeps; see preempt/rewrite/pause.h */
} seat;

typedef struct board_header {
    _Atomic uint32_t seats; /* no later one is taken */
} board_header;

static inline seat *board_seat(board_header *board, uint64_t page_size, uint32_t index) {
    return (seat *)((char *)board + page_size * (index + 1));
}
