/* What small operations cost two PEs over TCP, seen by standing in for parts of the C library. */
#include <shmem.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define ADDS 20000

static _Atomic long allocations, sends;
static _Atomic int threads_are_held;
static long word, cells[512], sum, block[512];

// NOLINTBEGIN(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);

void *malloc(size_t size) {
    allocations++;
    return __libc_malloc(size);
}

void *calloc(size_t count, size_t size) {
    allocations++;
    return __libc_calloc(count, size);
}

ssize_t sendmsg(int fd, const struct msghdr *message, int flags) {
    sends++;
    return syscall(SYS_sendmsg, fd, message, flags);
}

/* Only the engine's own threads sleep in this. */
int epoll_wait(int fd, struct epoll_event *events, int capacity, int timeout) {
    int count = epoll_pwait(fd, events, capacity, timeout, NULL);
    while (timeout && threads_are_held)
        usleep(1000);
    return count;
}
// NOLINTEND(bugprone-reserved-identifier,readability-inconsistent-declaration-parameter-name)

static void do_small_things(int other, long round) {
    shmem_long_p(&word, round, other);
    shmem_long_wait_until(&word, SHMEM_CMP_GE, round);
    shmem_long_atomic_add(cells, 1, other);
    shmem_long_put(block, cells, 512, other);
    shmem_long_get_nbi(&sum, &word, 1, other);
    shmem_barrier_all();
    shmem_long_sum_reduce(SHMEM_TEAM_WORLD, &sum, &word, 1);
    if (shmem_long_atomic_fetch_inc(cells + 1, other) != round - 1 || sum != 2 * round ||
        shmem_long_g(cells, other) != round)
        shmem_global_exit(2);
    shmem_barrier_all();
}

static long microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

/* Gives the sends beyond one for each 100 microseconds, after which updates leave anyway. */
static long add_in_a_session(int other) {
    long began = microseconds(), before = sends;
    shmem_ctx_session_start(SHMEM_CTX_DEFAULT, SHMEM_CTX_SESSION_BATCH, NULL, 0);
    for (int i = 0; i < ADDS; i++)
        shmem_long_atomic_add(cells + 2 + i * 37 % 500, 1, other);
    shmem_ctx_session_stop(SHMEM_CTX_DEFAULT);
    shmem_barrier_all();
    if (cells[2] != ADDS / 500)
        shmem_global_exit(3);
    return sends - before - (microseconds() - began) / 100;
}

static void resume(int signal) {
    kill((pid_t)sum, SIGCONT);
    (void)signal;
}

/* It is more than a link may leave unsent. */
static void put_to_a_stopped_pe(int me) {
    word = getpid();
    shmem_barrier_all();
    if (me == 0) {
        sum = shmem_long_g(&word, 1);
        kill((pid_t)sum, SIGSTOP);
        signal(SIGALRM, resume);
        alarm(1);
        for (cells[0] = 1; cells[0] <= 25000; cells[0]++)
            shmem_long_put(block, cells, 512, 1);
    }
    shmem_barrier_all();
    if (me == 1 && block[0] != 25000)
        shmem_global_exit(4);
}

int main(void) {
    shmem_init();
    int me = shmem_my_pe();
    do_small_things(!me, 1);
    threads_are_held = 1;
    long before = allocations;
    for (long round = 2; round < 300; round++)
        do_small_things(!me, round);
    long allocated = allocations - before;
    shmem_barrier_all(); /* since what follows is not small */
    threads_are_held = 0;
    long sent = add_in_a_session(!me);
    put_to_a_stopped_pe(me);
    printf("%ld %ld\n", allocated, sent);
    shmem_finalize();
}
