/* A *group* is a team or an active set, in one collective.
 *
 * The PEs on a machine read and write each other's arrays, between syncs. The first of each machine
 * is its *leader*, and the leaders exchange in a number of steps that grows with the logarithm of
 * their count. Nothing is written to a PE before it has entered the collective. */
#pragma once

#include "shmem/context.h"

#define STEPS 16      /* enough for MAX_PES */
#define LOCAL_RADIX 8 /* PEs that meet in one round */
#define MAIL_WORDS 4
#define SCRATCH_WORDS 112

/* Words that count signals. Each has the same senders in every collective, so a signal cannot be
 * taken for one of an earlier collective's. Step k's sender is 2^k places behind or ahead. */
typedef struct steps {
    long behind[STEPS], ahead[STEPS];
} steps;

/* This is a pSync, or a team's part of the control area. */
typedef struct sync_area {
    long local[7]; /* by round */
    long slices;   /* that other leaders have reduced */
    steps leaders, tails;
    long mail[STEPS][MAIL_WORDS]; /* by step, or by sender; see also doubling.c */
    long scratch[SCRATCH_WORDS];
    struct standstill { /* of a team whose PE has waited long, for the others to compare */
        uint64_t begun;
        char call[56];
    } standstill;
} sync_area;

_Static_assert(sizeof(sync_area) <= SHMEM_SYNC_SIZE * sizeof(long), "programs allocate it");

/* Some PEs, in order, by their numbers in the world. `me` is -1 if this one is not among them. */
typedef struct circle {
    int size, me;
    int *pes;
} circle;

/* A *run* is consecutive members on one machine, and its *tail* is its last. */
typedef struct layout {
    circle all, machine, leaders, tails;
    int *leader_of; /* by member: its leader's place among the leaders */
    int run_start;  /* the first member of this PE's run */
} layout;

typedef struct group {
    const char *call;
    const layout *layout;
    sync_area *area;
    sync_area *seen;   /* a team's counts go on. If NULL, signals are taken off the words again. */
    uint64_t begun;    /* collectives of the team */
    uint64_t of_world; /* its number among the collectives of all the PEs, or 0 */
} group;

/* Takes over the array. */
void layout_build(layout *layout, const char *call, int *pes, int size);
void layout_free(layout *layout);

/* The member that is `distance` ahead, around the circle. */
static inline int circle_pe(const circle *circle, int distance) {
    return circle->pes[(circle->me + distance + circle->size) % circle->size];
}

/* spin_wait_step(), but not for a PE that has left. */
void group_wait_step(const group *group, spin_wait *wait);

void group_signal(const group *group, long *word, int pe);
void group_await(const group *group, long *word, long count);

/* Puts, and then signals. */
void group_send(const group *group, void *dest, const void *source, size_t size, long *word,
                int pe);

void sync_machine(const group *group);
void sync_leaders(const group *group);
void group_sync(const group *group);

/* The second half of most collectives: every PE copies its leader's array. */
void spread_on_machine(const group *group, void *dest, size_t size);

/* `into` may be either operand. */
typedef struct operation {
    void (*apply)(void *into, const void *left, const void *right, size_t count);
    size_t width;
} operation;

void group_reduce(const group *group, void *dest, const void *source, size_t count,
                  operation operation);
void group_scan(const group *group, void *dest, const void *source, size_t count, operation sum,
                bool inclusive);

/* For the leaders, in place, on up to doubling_limit() bytes. The last is for a job's end. */
void reduce_by_doubling(const group *group, char *dest, size_t size, operation operation);
size_t doubling_limit(const circle *leaders);
void doubling_forget(void);

/* A PE's part of an array that the machine works on together, in bytes. */
void slice_of(const circle *circle, size_t size, size_t *start, size_t *end);

/* Reductions of up to SCRATCH_WORDS private words, in place. */
void group_unite(const group *group, uint64_t *words, size_t count);
uint64_t group_largest(const group *group, uint64_t value);

/* Gives `count` private words from each member, and one more that is 0. The caller frees them. */
uint64_t *group_gather(const group *group, const uint64_t *own, size_t count);

void group_broadcast(const group *group, void *dest, const void *source, size_t size, int root,
                     bool to_root);
void group_collect(const group *group, void *dest, const void *source, size_t size, bool fixed);
void group_alltoall(const group *group, void *dest, const void *source, ptrdiff_t dst,
                    ptrdiff_t sst, size_t count, size_t width);
