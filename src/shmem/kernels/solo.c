/* While all unfinished launches are single work-groups on one in-order queue of a processor, one
 * thread posts at a time, and it draws tickets without an atomic.
 *
 * That thread sets `drawing`, reads `solo`, draws, and clears `drawing`, with no fence. To withdraw
 * the promise, the host clears `solo` and has the system fence every thread. After that, the kernel
 * has either seen the change, or shows that it is drawing. */
#include "shmem/job/job.h"
#include "shmem/kernels/bridge.h"

#include <errno.h>
#include <linux/membarrier.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

static const void *promised_queue;

static long call_membarrier(int command) {
    return syscall(SYS_membarrier, command, 0, 0);
}

/* Only x86-64 has a carpool_draw_solo() that uses the promise. */
static bool can_promise(void) {
#ifdef __x86_64__
    static long commands;
    commands = commands ?: call_membarrier(MEMBARRIER_CMD_QUERY);
    return commands > 0 && (commands & MEMBARRIER_CMD_PRIVATE_EXPEDITED);
#else
    return false;
#endif
}

/* The first registration takes milliseconds, so only a program that needs it pays for it. */
static void withdraw(carpool_lane *lane) {
    __atomic_store_n(&lane->solo, 0, __ATOMIC_RELAXED);
    if (call_membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) ||
        call_membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED))
        die("shmemx_cl_launch", "membarrier() has failed: %s", strerror(errno));
    while (__atomic_load_n(&lane->drawing, __ATOMIC_ACQUIRE)) /* pairs with carpool_draw_solo() */
        sched_yield();
    promised_queue = NULL;
}

void solo_note_launch(carpool_lane *lane, const void *solo_queue, bool is_only_launch) {
    if (is_only_launch) {
        promised_queue = solo_queue && can_promise() ? solo_queue : NULL;
        __atomic_store_n(&lane->solo, promised_queue != NULL,
                         __ATOMIC_RELAXED); /* enqueuing orders it */
    } else if (promised_queue && solo_queue != promised_queue) {
        withdraw(lane);
    }
}
