/* The kernels' own code, with a thread for each work-item. So items share a crew's work and race
 * for the rings as on a GPU, which PoCL's do not; and the sanitizers see it. */
#include "driver.h"

#include <carpool_shmem/constants.h>
#include <carpool_shmem/kernel/builtins.h>
#include <carpool_shmem/kernel/layout.h>
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int carpool_private_kernel_begin(bool may_wait, const void *solo_queue, carpool_context **context);
void carpool_private_kernel_end(void);

#define CARPOOL_GLOBAL
#define CARPOOL_INLINE static inline __attribute__((unused))
#define CARPOOL_APART CARPOOL_INLINE
#define CARPOOL_ROUTINE CARPOOL_INLINE
#define CARPOOL_OTHER_SPACES(X, ...)
#define CARPOOL_ITEMS_TAKE_TURNS 0
#define CARPOOL_HAS_DOUBLE 1
#define CARPOOL_ITEM 0
#define CARPOOL_GROUP 2
#define SHMEM_CTX_INVALID NULL
#define SHMEM_TEAM_INVALID 0
#define SHMEM_TEAM_WORLD 1
#define SHMEM_TEAM_SHARED 2

typedef long long carpool_longlong;
typedef unsigned long long carpool_ulonglong;
typedef uint64_t __attribute__((may_alias)) carpool_any_64;
typedef uint32_t __attribute__((may_alias)) carpool_any_32;
typedef carpool_context *shmem_ctx_t;
typedef unsigned long shmem_team_t;

static pthread_t threads[GROUP_ITEMS];
static pthread_barrier_t meeting;
static _Thread_local unsigned item;
static long plain_words[GROUP_WORDS];
static kernel_run current;
static carpool_context *context;

// NOLINTBEGIN(performance-no-int-to-ptr)
/* TSan does not follow fences, so every access is ordered. */
static carpool_word carpool_load(carpool_word address, unsigned width, int in_order) {
    (void)in_order;
    return width == 8   ? __atomic_load_n((uint64_t *)address, __ATOMIC_ACQUIRE)
           : width == 4 ? __atomic_load_n((uint32_t *)address, __ATOMIC_ACQUIRE)
           : width == 2 ? __atomic_load_n((uint16_t *)address, __ATOMIC_ACQUIRE)
                        : __atomic_load_n((uint8_t *)address, __ATOMIC_ACQUIRE);
}

static void carpool_store(carpool_word address, unsigned width, carpool_word value, int in_order) {
    (void)in_order;
    if (width == 8)
        __atomic_store_n((uint64_t *)address, value, __ATOMIC_RELEASE);
    else if (width == 4)
        __atomic_store_n((uint32_t *)address, (uint32_t)value, __ATOMIC_RELEASE);
    else if (width == 2)
        __atomic_store_n((uint16_t *)address, (uint16_t)value, __ATOMIC_RELEASE);
    else
        __atomic_store_n((uint8_t *)address, (uint8_t)value, __ATOMIC_RELEASE);
}
// NOLINTEND(performance-no-int-to-ptr)

static carpool_word carpool_change(carpool_word address, unsigned width, int operation,
                                   carpool_word value, carpool_word compare) {
    if (width == 8) {
        CARPOOL_CHANGE_BY_BUILTINS(uint64_t);
    }
    CARPOOL_CHANGE_BY_BUILTINS(uint32_t);
}

/* As a GPU's private memory, a thread's stack is out of the host's reach. */
static int carpool_is_global(carpool_word address) {
    return address - (uintptr_t)__builtin_frame_address(0) > 65536;
}

static void carpool_order(int everything) {
    (void)everything;
}

static void carpool_rest(unsigned round) {
    round < 16 ? (void)sched_yield() : (void)usleep(20);
}

static void carpool_meet(int crew) {
    if (crew == CARPOOL_GROUP)
        pthread_barrier_wait(&meeting);
}

#define carpool_prefetch(address)
#define carpool_draw_solo(lane, ticket) 0
#define carpool_halt() pause()
#define carpool_clock() 1UL
#define carpool_rank(crew) ((crew) == CARPOOL_GROUP ? item : 0)
#define carpool_ranks(crew) ((crew) == CARPOOL_GROUP ? GROUP_ITEMS : 1)

#define KERNEL static
#define GLOBAL
#define ALL(routine) routine##_work_group
#define ITEM item
#define ITEMS GROUP_ITEMS
#define MEET() carpool_meet(CARPOOL_GROUP)

// clang-format off
#include <carpool_shmem/kernel/ring.h>
#include <carpool_shmem/kernel/operations.h>
#include <carpool_shmem/kernel/collectives.h>
#include <carpool_shmem/kernel/context_first.h>
#include <carpool_shmem/kernel/routines.h>
#include "kernels.h"
// clang-format on

#define RUN_IF_NAMED(kernel)                                                                       \
    if (strcmp(current.name, #kernel) == 0)                                                        \
        kernel(context, current.words, plain_words, current.team);

static char numbers[GROUP_ITEMS]; /* by their addresses */

static void *run_item(void *number) {
    item = (unsigned)((char *)number - numbers);
    KERNELS(RUN_IF_NAMED)
    return NULL;
}

static void start(const kernel_run *run) {
    current = *run;
    memset(plain_words, 0, sizeof plain_words);
    pthread_barrier_init(&meeting, NULL, GROUP_ITEMS);
    if (carpool_private_kernel_begin(true, NULL, &context))
        abort();
    for (int i = 0; i < GROUP_ITEMS; i++)
        if (pthread_create(&threads[i], NULL, run_item, &numbers[i]))
            abort();
}

static long finish(void) {
    for (int i = 0; i < GROUP_ITEMS; i++)
        pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&meeting);
    carpool_private_kernel_end();
    return plain_words[0];
}

const language on_threads = {start, finish};
