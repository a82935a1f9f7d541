/* The clock, and every way in which the library blocks. Waits return 0, -ETIMEDOUT or -EINTR (see
 * thread_state), and leave the wording of a timeout to their caller. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Nanoseconds on the monotonic clock. */
typedef int64_t instant;

#define IN_MILLISECONDS(time) ((double)(time) / MILLISECOND)
#define NEVER INT64_MAX
#define MICROSECOND ((instant)1000)
#define MILLISECOND (1000 * MICROSECOND)
#define SECOND (1000 * MILLISECOND)

instant clock_now(void);

/* NEVER for a negative timeout. */
instant deadline_after(double seconds);

/* -EINTR if the thread's interrupt hook says so. */
int wait_check_interrupt(void);

/* Brackets short waits whose caller could not report an interrupt. Nests. */
void wait_defer_interrupts(bool begin);

/* For timed locks, which take no other clock in older C libraries. */
struct timespec wall_time_after(instant delay);

int wait_for_fd(int fd, short events, instant deadline);
int wait_for_mutex(pthread_mutex_t *mutex, instant deadline);

/* One step of polling for something that cannot ring a bell; each is longer, up to 1 ms. `round`
 * starts at 0. */
int wait_backoff(unsigned *round, instant deadline);

/* Yields, and gives how long that took. If it was a time slice, a busy thread shares the processor,
 * and only a sleeper gets ahead of that: this thread should then not poll for a while. */
instant wait_yield(instant now);
bool wait_should_sleep(instant now);

/* Lets threads sleep until something changes. Read the bell, check the condition, then wait with
 * what was read: a ring in between is not lost. Zero is a valid initial state. */
typedef struct bell {
    _Atomic uint32_t rings;
    _Atomic uint32_t sleepers;
} bell;

uint32_t bell_read(bell *bell);
void bell_ring(bell *bell);
void bell_ring_one(bell *bell);
int bell_wait(bell *bell, uint32_t seen, instant deadline);

/* The same between processes, on a word that they share. A wait may end early. */
void word_ring(_Atomic uint32_t *word);
void word_wait(_Atomic uint32_t *word, uint32_t seen, instant deadline);
