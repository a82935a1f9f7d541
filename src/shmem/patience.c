/* A plain store cannot wake anybody, so waits poll. A thread spins only while its yields show that
 * nobody else wants its processor. A long wait sleeps, for a small part of what it has waited. */
#include "shmem/job/job.h"
#include "shmem/network/network.h"

#include <sched.h>
#include <time.h>

#define SPINS 256
#define SWITCH (2 * MICROSECOND) /* a yield that takes this long has let another thread run */
#define CALM_YIELDS 8
#define WAKEFUL (2 * MILLISECOND)
#define LONGEST_SLEEP MILLISECOND
#define TESTS_PER_YIELD 16

/* Yields to come before this thread spins again. */
static _Thread_local __attribute__((tls_model("initial-exec"))) unsigned crowded, failed_tests;

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

void bide(patience *patience) {
    if (patience->rounds++ == 0 && world.networked)
        outboxes_flush();
    if (!crowded && !world.networked && patience->rounds % SPINS) {
        relax();
        return;
    }
    instant now = clock_now();
    patience->since = patience->since ? patience->since : now;
    patience->waited = now - patience->since;
    if (patience->waited > WAKEFUL) {
        job_exit_if_ending();
        nanosleep(&(struct timespec){.tv_nsec = MIN(patience->waited / 64, LONGEST_SLEEP)}, NULL);
        patience->rounds = SPINS - 1;
        return;
    }
    sched_yield();
    crowded = clock_now() - now > SWITCH ? CALM_YIELDS : crowded - (crowded > 0);
}

void bide_after_test(void) {
    if (++failed_tests % TESTS_PER_YIELD)
        return;
    if (world.networked)
        outboxes_flush();
    sched_yield();
}
