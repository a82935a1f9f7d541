/* The library's own threads. They block all signals, which belong to the host program. */
#pragma once

#include <pthread.h>
#include <stddef.h>

#define MAX_THREADS 64

int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *context);

/* How many threads memory-bound work should use: the processors available, at most 8. */
unsigned thread_default_count(void);

/* Runs step(0) to step(count - 1) on the caller and temporary threads, until one fails or the
 * caller is interrupted. Only the caller runs `report`, which may be NULL, after each of its steps.
 */
int parallel_for(size_t count, int (*step)(void *context, size_t index),
                 void (*report)(void *context), void *context);
