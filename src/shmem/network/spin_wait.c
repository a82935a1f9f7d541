/* A plain store cannot wake anybody, so waits poll. How depends on what a thread's yields show:
 *
 * - They return at once: the processor is its own, so it spins.
 * - They take microseconds: other PEs share it, so it yields at once.
 * - They take a time slice: a busy thread shares it, which only a sleeper can get ahead of.
 *
 * A long wait sleeps, for a small part of what it has waited. In a job with a network, each round
 * reads the sockets, and a sleep ends when one of them has something. */
#include "shmem/job/job.h"
#include "shmem/network/network.h"

#include <sched.h>
#include <time.h>

#define SPINS 256
#define SWITCH (2 * MICROSECOND) /* a yield that takes this long has let another thread run */
#define CALM_YIELDS 8
#define WAKEFUL (2 * MILLISECOND)
#define WAKEFUL_FOR_NETWORK (10 * MILLISECOND)
#define DRIVES_PER_YIELD 32
#define LONGEST_SLEEP MILLISECOND
#define TESTS_PER_YIELD 16

static _Thread_local __attribute__((tls_model("initial-exec"))) struct {
    unsigned crowded; /* yields to come before it spins again */
    unsigned failed_tests;
} own;

static void yield(instant now) {
    own.crowded = wait_yield(now) > SWITCH ? CALM_YIELDS : own.crowded - (own.crowded > 0);
}

/* Gives how long to sleep, or 0. */
static instant take_stock(spin_wait *wait, instant now, instant wakeful) {
    wait->since = wait->since ? wait->since : now;
    wait->waited = now - wait->since;
    if (now - MAX(wait->since, wait->heard_at) <= wakeful && !wait_should_sleep(now))
        return 0;
    job_exit_if_ending();
    return MIN(wait->waited / 64 + 1, LONGEST_SLEEP);
}

static void drive(spin_wait *wait) {
    bool is_first = wait->rounds++ == 0;
    if (is_first)
        outboxes_flush();
    instant now = clock_now(), sleep = take_stock(wait, now, WAKEFUL_FOR_NETWORK);
    if (!sleep && !is_first && (own.crowded || wait->rounds % DRIVES_PER_YIELD == 0))
        yield(now);
    if (carpool_private_engine_drive(network_engine, sleep))
        wait->heard_at = now;
}

void spin_wait_step(spin_wait *wait) {
    if (world.networked) {
        drive(wait);
        return;
    }
    if (++wait->rounds % SPINS && !own.crowded) {
        relax();
        return;
    }
    instant now = clock_now(), sleep = take_stock(wait, now, WAKEFUL);
    if (sleep) {
        nanosleep(&(struct timespec){.tv_nsec = sleep}, NULL);
        wait->rounds = SPINS - 1;
    } else {
        yield(now);
    }
}

void spin_after_test(void) {
    bool yields = ++own.failed_tests % TESTS_PER_YIELD == 0;
    if (world.networked) {
        if (yields)
            outboxes_flush();
        carpool_private_engine_drive(network_engine, 0);
    }
    if (yields)
        sched_yield();
}
