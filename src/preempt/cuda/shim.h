/* The CUDA shim. It holds the program's own calls, and keeps no queue: a command reaches the driver
 * on the thread that gave it, or that call has not returned. */
#pragma once

#include "base/util.h"
#include "device/driver.h"
#include "preempt/client.h"
#include "preempt/cuda/api.h"
#include "preempt/hooks.h"
#include "preempt/registry.h"

/* The driver's own functions. One that it lacks gives CUDA_NOT_FOUND. */
extern struct shim_api { SHIM_CALLS(DRIVER_MEMBER) } api;
/* Those that the hooks stand for, or NULL. Both tables are set at the first call. */
extern entry_point *originals[HOOK_COUNT];

typedef struct intercepted intercepted;
typedef cu_result handler(const intercepted *call);

typedef struct hook {
    const char *symbol, *name;
    int version;
    bool per_thread;
    handler *handle;
    int stream, size;
} hook;

struct intercepted {
    hook_id id;
    const hook *hook;
    word *words;
};

#define DECLARE_HANDLER(symbol, name, version, per_thread, role, stream, size)                     \
    handler handle_##role;
HOOKS(DECLARE_HANDLER) // NOLINT(readability-redundant-declaration): many share one

#define ARGUMENT(call, index, type) ((type *)as_pointer((call)->words[index]))

/* Makes the call as it was given; or that of another hook. */
cu_result pass_on(const intercepted *call);
cu_result call_driver(hook_id id, const word *words);

/* The call's stream, or the default one that it stands for, in a form that means the same to the
 * functions in `api`. */
cu_stream stream_of(const intercepted *call);
cu_stream stream_named(const intercepted *call, cu_stream stream);
bool is_capturing(cu_stream stream);

/* A device. It is never freed. */
typedef struct card {
    registered key;
    struct card *older; /* see card_next() */
    int handle;
    char uuid[DEVICE_NAME_CAPACITY];
    scheduler_client *client;
    _Atomic uint64_t pooled; /* bytes that --swap has from Carpool's pool; relaxed */
    pthread_mutex_t lock;    /* for the rest, and for its contexts' events */
    LIST_HEAD(, course) courses;
    unsigned held;               /* threads */
    _Atomic instant recorded_at; /* relaxed */

    /* At guard, no other thread's command may come between two attempts of a kernel. */
    pthread_mutex_t guarding;
    pthread_rwlock_t order; /* written by the holder of that, and read by whoever submits */

    /* See kernels.c. */
    SLIST_HEAD(, kernel) kernels;
    instant flushed_at;

    /* See pools.c. */
    pthread_mutex_t pooling;
    LIST_HEAD(, driver_pool) pools;
    instant pools_seen_at;
} card;

#define SPARE_EVENTS 64

typedef struct context {
    registered key;
    cu_context handle;
    card *card;
    cu_event spare_events[2][SPARE_EVENTS]; /* untimed, and timed */
    size_t spare_counts[2];
    SLIST_HEAD(, scratch) scratches; /* see guard.c */
} context;

/* contexts.c. These make the record on first use, and may give NULL. */
card *card_of(int device);
context *context_of(cu_stream stream);
/* These two make no record. */
context *context_find(cu_context handle);
void context_forget(cu_context handle);
/* The cards that the program has used, starting from NULL. */
card *card_next(const card *card);
bool card_identify(int device, char uuid[DEVICE_NAME_CAPACITY], size_t *size);
int ordinal_of(int device);

/* These bracket our own calls, which must not disturb a capture on another thread. */
cu_capture_mode context_enter(const context *context);
void context_leave(cu_capture_mode mode);

/* What has ended with a context. The first two are called under the card's lock. */
void flights_forget(context *context);
void scratches_forget(context *context);
void allocations_forget(cu_context context, bool only_pooled);
void modules_forget(cu_context context);

/* pools.c. The first is client_charge(), which may also empty the driver's pools to make room. The
 * second charges the memory of the graph that the call uploads or launches. */
bool card_charge(card *card, uint64_t bytes);
cu_result pools_admit_graph(const intercepted *call);
/* Gives whether that made room. */
bool pools_trim(card *card);
/* Refunds what the driver has given back. */
void pools_review(card *card, bool is_routine);

/* swap.c. Without --swap these do nothing. Between the first two, the program's memory is there. */
cu_result swap_enter(void);
void swap_leave(void);
instant swap_tend(void);
bool swap_is_on(void);
/* -ENOMEM if there is no room; after any other failure, the driver's allocator may be used. */
int swap_allocate(const card *card, uint64_t size, carpool_buffer **buffer);
