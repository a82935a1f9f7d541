/* What this PE knows of its job, and how a symmetric address becomes a pointer to another PE's
 * memory. Unless it says otherwise, a field changes only while the job starts or ends.
 *
 * Symmetric memory is a PE's heap, its executable's globals, and its control area, which has the
 * words of the teams' collectives. A *neighbour* is a PE whose memory this one maps. */
#pragma once

#include "base/error.h"
#include "base/util.h"
#include "base/wait.h"
#include "shmem/routine.h"

#include <carpool_shmem/kernel/layout.h>

/* A team's slot has a pSync for the host's collectives, and then the area of the kernels'. */
#define MAX_TEAMS CARPOOL_TEAMS
#define PSYNC_SIZE (SHMEM_SYNC_SIZE * sizeof(long))
#define SLOT_SIZE (PSYNC_SIZE + sizeof(carpool_area))
#define CONTROL_SIZE (SLOT_SIZE * MAX_TEAMS)

/* A neighbour's memory is mapped when it is first used. Release and acquire. */
typedef struct window {
    _Atomic(char *) heap, globals;
} window;

typedef struct pe_facts {
    int leader;        /* the first of its neighbours, which stands for its machine */
    int place;         /* among those */
    bool same_program; /* so that its globals are symmetric with ours */
} pe_facts;

extern struct world {
    unsigned size; /* 0 unless the library is initialized */
    int me;
    char *heap;
    _Atomic uint64_t heap_used; /* the end of what is allocated; relaxed, behind a barrier */
    char *globals;
    uint64_t globals_size;
    window *windows;        /* by PE */
    bool networked;         /* some PE is not a neighbour */
    bool has_first_release; /* some PE runs that, so reductions take its steps */

    uint64_t heap_span;
    char *controls; /* those of all neighbours, by place */
    char *control;
    pe_facts *pes;
    _Atomic uint64_t collectives; /* of all the PEs, that this one has begun; relaxed */
} world;

extern bool has_been_initialized;

/* Prints the message, after the call's name, and ends the job. */
_Noreturn void die(const char *call, const char *format, ...) PRINTF_LIKE(2);
void warn(const char *call, const char *format, ...) PRINTF_LIKE(2);

/* These die if the library is not initialized, or the PE does not exist. */
void require_world(const char *call);
void require_pe(const char *call, int pe);

static inline bool is_neighbour(int pe) {
    return world.pes[pe].leader == world.pes[world.me].leader;
}

/* Unlike for range_fits(), even an empty range must begin inside. */
static inline bool is_within(const void *address, size_t size, const char *start, uint64_t extent) {
    uint64_t offset = (uintptr_t)address - (uintptr_t)start;
    return offset < extent && size <= extent - offset;
}

/* Where the PE has `size` symmetric bytes. NULL if that takes more thought: see locate(). */
static inline char *locate_quickly(const void *address, size_t size, int pe) {
    if ((unsigned)pe >= world.size)
        return NULL;
    char *base = NULL;
    uint64_t offset = (uintptr_t)address - (uintptr_t)world.heap;
    if (range_fits(offset, size, atomic_load_explicit(&world.heap_used, memory_order_relaxed)))
        base = atomic_load_explicit(&world.windows[pe].heap, memory_order_acquire);
    else if (range_fits(offset = (uintptr_t)address - (uintptr_t)world.globals, size,
                        world.globals_size))
        base = atomic_load_explicit(&world.windows[pe].globals, memory_order_acquire);
    return base ? base + offset : NULL;
}

/* The same, but NULL means that the PE is reached through the network. They die of a bad PE or
 * address. To be read, the executable's constants count as symmetric too. */
char *locate(const char *call, const void *address, size_t size, int pe);
const char *locate_source(const char *call, const void *address, size_t size, int pe);

/* calloc(), for memory without which the PEs could not stay in step. */
void *require_memory(const char *call, size_t count, size_t size);

bool is_symmetric(const void *address, size_t size, int pe);

/* count * size, or else more than any memory. */
static inline size_t bytes_of(size_t count, size_t size) {
    size_t product = 0;
    return __builtin_mul_overflow(count, size, &product) ? SIZE_MAX : product;
}

/* How every wait passes its time: it spins, yields, and at last sleeps. It begins as zeros. */
typedef struct spin_wait {
    unsigned rounds;
    unsigned looks; /* that the waiter has taken at why it takes so long */
    instant since, waited;
    instant heard_at; /* when the network last brought something */
} spin_wait;

void spin_wait_step(spin_wait *wait);

/* Tells the processor that this thread spins. */
static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* For a test that has failed, and may be in the program's own loop. */
void spin_after_test(void);
