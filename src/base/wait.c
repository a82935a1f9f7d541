#include "base/wait.h"

#include "base/error.h"
#include "base/util.h"

#include <limits.h>
#include <linux/futex.h>
#include <poll.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define SPIN (20 * MICROSECOND)
#define SLICE (700 * MICROSECOND)
#define LONGEST_SLEEPY (250 * MILLISECOND)
#define INTERRUPT_INTERVAL (50 * MILLISECOND)

instant clock_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

instant deadline_after(double seconds) {
    if (seconds < 0 || seconds > 1e9)
        return NEVER;
    return clock_now() + (seconds > 0 ? (instant)(seconds * 1e9) : 0);
}

int wait_check_interrupt(void) {
    thread_state *thread = carpool_private_thread();
    if (thread->interrupted && !thread->interrupts_deferred &&
        thread->interrupted(thread->interrupt_context))
        return fail(EINTR, "interrupted");
    return 0;
}

void wait_defer_interrupts(bool begin) {
    carpool_private_thread()->interrupts_deferred += begin ? 1 : -1;
}

/* How long the next sleep may last. */
static struct timespec next_sleep(instant deadline) {
    instant left = MAX(deadline - clock_now(), 0);
    left = MIN(left, carpool_private_thread()->interrupted ? INTERRUPT_INTERVAL : 86400 * SECOND);
    return (struct timespec){.tv_sec = left / SECOND, .tv_nsec = left % SECOND};
}

static int may_go_on(instant deadline) {
    return clock_now() >= deadline ? -ETIMEDOUT : wait_check_interrupt();
}

int wait_for_fd(int fd, short events, instant deadline) {
    int status = 0;
    while (status == 0) {
        struct pollfd entry = {.fd = fd, .events = events};
        struct timespec limit = next_sleep(deadline);
        if (ppoll(&entry, 1, &limit, NULL) > 0)
            return 0;
        status = may_go_on(deadline);
    }
    return status;
}

struct timespec wall_time_after(instant delay) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    delay += now.tv_nsec;
    return (struct timespec){now.tv_sec + delay / SECOND, delay % SECOND};
}

int wait_for_mutex(pthread_mutex_t *mutex, instant deadline) {
    int status = 0;
    while (status == 0) {
        struct timespec limit = wall_time_after(INTERRUPT_INTERVAL);
        int result = pthread_mutex_timedlock(mutex, &limit);
        if (result != ETIMEDOUT)
            return -result;
        status = may_go_on(deadline);
    }
    return status;
}

int wait_backoff(unsigned *round, instant deadline) {
    if (clock_now() >= deadline)
        return -ETIMEDOUT;
    if (++*round < 16) {
        sched_yield();
        return 0;
    }
    struct timespec pause = {.tv_nsec = MIN(*round * MICROSECOND * 4, MILLISECOND)};
    nanosleep(&pause, NULL);
    return wait_check_interrupt();
}

static _Thread_local struct { instant until, length; } sleepy;

/* Finding out costs a slice, so the while doubles for as long as nothing changes. */
instant wait_yield(instant now) {
    sched_yield();
    instant took = clock_now() - now;
    if (took > SLICE) {
        bool is_again = now < sleepy.until + sleepy.length;
        sleepy.length = MIN(is_again ? 2 * sleepy.length : 8 * SLICE, LONGEST_SLEEPY);
        sleepy.until = now + took + sleepy.length;
    }
    return took;
}

bool wait_should_sleep(instant now) {
    return now < sleepy.until;
}

uint32_t bell_read(bell *bell) {
    /* Acquire, pairs with the increment in ring(). */
    return atomic_load_explicit(&bell->rings, memory_order_acquire);
}

static void ring(bell *bell, int count) {
    /* Sequentially consistent with bell_wait(): either we see the sleeper, or it sees the ring. */
    atomic_fetch_add_explicit(&bell->rings, 1, memory_order_seq_cst);
    if (atomic_load_explicit(&bell->sleepers, memory_order_seq_cst))
        syscall(SYS_futex, &bell->rings, FUTEX_WAKE_PRIVATE, count, NULL, NULL, 0);
}

void bell_ring(bell *bell) {
    ring(bell, INT_MAX);
}

void bell_ring_one(bell *bell) {
    ring(bell, 1);
}

int bell_wait(bell *bell, uint32_t seen, instant deadline) {
    instant now = clock_now(), spin_until = MIN(now + SPIN, deadline);
    while (bell_read(bell) == seen && now < spin_until && !wait_should_sleep(now))
        now += wait_yield(now);
    while (bell_read(bell) == seen) {
        if (clock_now() >= deadline)
            return -ETIMEDOUT;
        struct timespec limit = next_sleep(deadline);
        /* Sequentially consistent with ring(). */
        atomic_fetch_add_explicit(&bell->sleepers, 1, memory_order_seq_cst);
        syscall(SYS_futex, &bell->rings, FUTEX_WAIT_PRIVATE, seen, &limit, NULL, 0);
        atomic_fetch_sub_explicit(&bell->sleepers, 1, memory_order_seq_cst);
        if (bell_read(bell) == seen && wait_check_interrupt() < 0)
            return -EINTR;
    }
    return 0;
}

void word_ring(_Atomic uint32_t *word) {
    /* Release, pairs with the acquire by which a waiter reads `seen`. */
    atomic_fetch_add_explicit(word, 1, memory_order_release);
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void word_wait(_Atomic uint32_t *word, uint32_t seen, instant deadline) {
    struct timespec limit = next_sleep(deadline);
    syscall(SYS_futex, word, FUTEX_WAIT, seen, &limit, NULL, 0);
}
