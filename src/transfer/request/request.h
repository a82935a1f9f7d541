/* A request waits for its device stream, and for its regions to be awake. It checks the pages of
 * those that are elastic, and then moves each of its items in each of its layers, a chunk at a
 * time; does its atomic; and sends its notification. It is in one queue at a time. */
#pragma once

#include "base/error.h"
#include "device/reach.h"
#include "transfer/region/region.h"

#include <sys/uio.h>

/* Up to this, a request is copied by the thread that posts it. */
#define INLINE_BYTES (256 * KIB)

/* An item starts at offset + index * stride. If `run_size` is not 0, its bytes lie in runs. */
typedef struct side {
    uint64_t offset, stride;
    uint64_t run_size, run_stride;
} side;

typedef struct layer {
    carpool_region *local; /* NULL for an atomic */
    carpool_remote *remote;
    uint32_t ticket; /* for the remote's gate */
    side near, far;
    uint64_t unit; /* an item has length * unit bytes */
} layer;

/* A place among a request's bytes. */
typedef struct cursor {
    size_t layer, item;
    uint64_t byte;
} cursor;

struct carpool_request {
    carpool_engine *engine;
    instant deadline;
    _Atomic bool ended; /* released after the result is final; read without the lock */
    bool polled;        /* its replies come on the link; it does not change once posted */
    bell bell;
    int status;
    char *error;             /* NULL if there was no memory for it */
    uint64_t value;          /* what the atomic found */
    carpool_peer *connected; /* with a user's count */
    request_watcher *watchers;

    LIST_ENTRY(carpool_request) link;
    task ending;
    TAILQ_ENTRY(carpool_request) queue_link;
    request_queue *queue;
    unsigned references;
    unsigned copying;    /* chunks that touch local memory and cannot be stopped */
    unsigned pending;    /* steps that it need not wait for after a failure, such as frames */
    bool awaits_stream;  /* it waits for a device's stream */
    bool begun;          /* it is past being parked */
    bool active;         /* its regions count it */
    bool applied;        /* only the notification is left */
    bool picked;         /* see request_pick() */
    bool is_elastic;     /* one of its regions is */
    bool asks_for_pages; /* see pages.h */
    bool bulk;           /* it is too large to be sent on the link, or is on a card */

    /* The link and the layers are referenced until it ends. One that connects has neither. */
    carpool_peer *peer;
    bool write;
    uint64_t size, left;
    bool signals; /* `atomic` is still to be done, in the layer after those with items */
    frame_atomic atomic;
    const void *notify; /* NULL once it is sent */
    size_t notify_size;
    size_t layer_count, all_layers, item_count;
    carpool_span *items; /* none is empty */
    cursor next, next_check;
    layer layers[];
};

#define CHUNK_PIECES FRAME_RANGE_LIMIT

/* A part of a request, between one region and one remote. All offsets are in range. */
typedef struct chunk {
    const layer *layer;
    char *local;
    const carpool_remote *remote;
    bool write;
    bool streaming; /* the request is too large for the cache */
    uint64_t size;
    size_t count;
    carpool_span pieces[CHUNK_PIECES];
} chunk;

extern service request_service, worker_service, stream_event_service;

/* What a request that completed without an allocation points to. */
extern carpool_request request_completed;

/* Needs no lock. Acquire, pairs with the release that ends it. */
static inline bool request_has_ended(const carpool_request *request) {
    return atomic_load_explicit(&request->ended, memory_order_acquire);
}

/* The same, as a condition to wait for. */
bool request_is_over(void *request);

/* Takes the lock. The request is checked and filled in. `event` may be NULL. */
struct stream_event;
void request_start(carpool_request *request, struct stream_event *event);

/* Gives it the handle's reference, and one until it ends. */
void request_enlist(carpool_request *request);
void request_drop(carpool_request *request);

/* Submits its next step, or ends it. Call after any change. */
void request_advance(carpool_request *request);
/* The transport for its next step, or NULL if none can be taken now. */
const transport *request_next_transport(carpool_request *request);
/* Moves it from its queue, if any, to another or to none. False if it was there already. */
bool request_enqueue(carpool_request *request, request_queue *queue);
/* Has it fail at its deadline, even if nobody waits for it. */
void request_watch_deadline(carpool_request *request);
/* Fails it if one of its regions has gone. */
void request_check_gates(carpool_request *request);
void requests_review_parked(carpool_engine *engine);

/* These fail a request whose deadline has passed. The last is for a queue of large ones. */
bool request_is_live(carpool_request *request);
carpool_request *request_first_live(request_queue *queue);
carpool_request *request_pick(request_queue *queue);

static inline bool request_has_bytes_left(const carpool_request *request) {
    return request->item_count && request->next.layer < request->layer_count;
}

/* Only if it has bytes left. The first moves a cursor of the caller's, and changes nothing else. */
void request_cut_chunk(const carpool_request *request, cursor *at, uint64_t limit, chunk *chunk);
void request_take_chunk(carpool_request *request, uint64_t limit, chunk *chunk);

/* Makes `piece` the chunk's local side, and gives the memory that it stands in for. These three
 * need no lock. A NULL card stands for the host. */
void chunk_redirect(chunk *chunk, char *piece, struct iovec parts[CHUNK_PIECES]);
int staging_copy(const device *card, const struct iovec *parts, size_t count, char *piece,
                 bool gather);

/* For a remote that is mapped here. It fills in an order for each piece. */
void chunk_list_orders(const chunk *chunk, copy_order *orders);

static inline word_change word_change_of(const frame_atomic *atomic, char *region_address) {
    return (word_change){region_address + atomic->offset, atomic->operation, atomic->width,
                         atomic->value, atomic->compare};
}

/* Bracket a pending step, which keeps the request's memory. */
void request_begin_step(carpool_request *request);
void request_end_step(carpool_request *request);

/* The first failure counts. The request ends once nothing is copying for it. */
void request_fail(carpool_request *request, int code, const char *format, ...) PRINTF_LIKE(3);
void request_fail_disconnected(carpool_request *request);
/* The region's owner refused with `code`; or, if that is 0, one of the layer's gates did. */
void request_fail_refused(carpool_request *request, const layer *layer, int code);
/* With the thread's message. */
void request_fail_copying(carpool_request *request, int status);
void requests_fail_on_region(const carpool_region *region, bool parked_too, int code,
                             const char *reason);

/* Large enough to hide the lock, and small enough that a fence or a cancel waits for microseconds.
 */
#define WORKER_CHUNK (512 * KIB)

/* The `submit` of a transport whose `move` the engine's workers call. */
void workers_submit(carpool_request *request);

/* Copies one chunk of such a request, or does its atomic. Releases the lock meanwhile. */
void worker_step(carpool_request *request);

/* An event stands for the work that was on a device's stream. Making one needs no lock; the second
 * takes it over, and has the request wait for that work. */
int stream_event_create(const char *device, void *stream, struct stream_event **created);
void stream_event_await(struct stream_event *event, carpool_request *request);
