/* Records, found by the handle that a driver gave the program. A record begins with a `registered`.
 * The lock guards only the finding: a record is as long-lived as the program's own handle. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct registered {
    uint64_t handle;
    unsigned references; /* the program's, under the lock */
} registered;

typedef struct registry {
    pthread_mutex_t lock;
    void *tree;
    /* Relaxed: whoever has a handle has seen it added, and any earlier one like it removed. */
    _Atomic unsigned count;
    _Atomic uint64_t removals;
} registry;

#define REGISTRY                                                                                   \
    { .lock = PTHREAD_MUTEX_INITIALIZER }

/* With one reference. False if memory has run out, or the handle has a record. */
bool registry_add(registry *registry, registered *record, const void *handle);

/* These give NULL for a handle that has no record. */
void *registry_find(registry *registry, const void *handle);
void *registry_retain(registry *registry, const void *handle);

/* Gives the record only if that was its last reference, and it has been taken out. */
void *registry_release(registry *registry, const void *handle);

/* Takes out and gives a record that matches, whatever its references; or NULL. */
void *registry_take(registry *registry, bool (*matches)(const void *record, const void *context),
                    const void *context);
