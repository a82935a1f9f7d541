/* The library's own threads. They block all signals, which belong to the host program. */
#pragma once

#include <pthread.h>
#include <stddef.h>

#define MAX_THREADS 64

int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *context);

/* For a thread that must outlast a shortage of memory. In a library that was loaded at run time,
 * glibc allocates a thread's own variables at their first use, and ends the process if it cannot.
 * So this waits until the thread has them. */
int thread_start_service(pthread_t *thread, const char *name, void *(*run)(void *), void *context);

/* How many threads memory-bound work should use: the processors available, at most 8. */
unsigned thread_default_count(void);

/* Runs step(0) to step(count - 1) on the caller and temporary threads, until one fails or the
 * caller is interrupted. Only the caller runs `report`, which may be NULL, after each of its steps.
 */
int parallel_for(size_t count, int (*step)(void *context, size_t index),
                 void (*report)(void *context), void *context);
