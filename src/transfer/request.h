/* A request waits for its device stream, and for its regions to be awake. It then moves each of its
 * items in each of its lanes, a chunk at a time; does its atomic; and sends its notification. It is
 * in one queue at a time: the engine's, or one of its link's. */
#pragma once

#include "base/error.h"
#include "transfer/transport.h"

/* Up to this, a request is copied by the thread that posts it. */
#define INLINE_BYTES (256 * KIB)

/* An item starts at offset + index * stride. If `run_size` is not 0, its bytes lie in runs. */
typedef struct side {
    uint64_t offset, stride;
    uint64_t run_size, run_stride;
} side;

typedef struct lane {
    carpool_region *local; /* NULL for an atomic */
    carpool_remote *remote;
    uint32_t ticket; /* for the remote's gate */
    side near, far;
    uint64_t unit; /* an item has length * unit bytes */
} lane;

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
    SLIST_ENTRY(carpool_request) ended_link;
    TAILQ_ENTRY(carpool_request) queue_link;
    request_queue *queue;
    unsigned references;
    unsigned copying; /* chunks that touch local memory and cannot be stopped */
    unsigned direct;  /* those of them that UCX has */
    unsigned flying;  /* frames, and whatever else it need not wait for after a failure */
    instant give_up_at;
    bool marked;  /* it waits for a device's stream */
    bool begun;   /* it is past being parked */
    bool active;  /* its regions count it */
    bool applied; /* only the notification is left */
    bool picked;  /* see request_pick() */
    bool bulk;    /* over tcp, it goes on the streams */

    /* The link and the lanes are referenced until it ends. One that connects has neither. */
    carpool_peer *peer;
    bool write;
    uint64_t size, left;
    bool signals; /* `atomic` is still to be done, in the lane after those with items */
    frame_atomic atomic;
    const void *notify; /* NULL once it is sent */
    size_t notify_size;
    size_t lane_count, all_lanes, item_count;
    carpool_span *items; /* none is empty */
    size_t next_lane, next_item;
    uint64_t next_byte;
    lane lanes[];
};

/* What a request that completed without an allocation points to. */
extern carpool_request request_completed;

/* Needs no lock. */
bool request_has_ended(const carpool_request *request);

/* Takes the lock. The request is checked and filled in. `marker` may be NULL. */
struct marker;
void request_start(carpool_request *request, struct marker *marker);

/* Gives it the handle's reference, and one until it ends. */
void request_enlist(carpool_request *request);
void request_drop(carpool_request *request);

/* Moves it to the queue for its next step, or ends it. Call after any change. */
void request_advance(carpool_request *request);
/* Fails it if one of its regions has gone. */
void request_check_gates(carpool_request *request);
void requests_review_parked(carpool_engine *engine);

/* These fail a request whose deadline has passed. The last is for a queue of large ones. */
bool request_is_live(carpool_request *request);
carpool_request *request_first_live(request_queue *queue);
carpool_request *request_pick(request_queue *queue);

/* A chunk can be taken only if it has bytes left. */
bool request_has_bytes_left(const carpool_request *request);
void request_take_chunk(carpool_request *request, uint64_t limit, chunk *chunk);

/* Bracket a frame's flight. */
void request_take_off(carpool_request *request);
void request_land(carpool_request *request);

/* The first failure counts. The request ends once nothing is copying for it. */
void request_fail(carpool_request *request, int code, const char *format, ...) PRINTF_LIKE(3);
void request_fail_disconnected(carpool_request *request);
/* The region's owner refused with `code`; or, if that is 0, one of the lane's gates did. */
void request_fail_refused(carpool_request *request, const lane *lane, int code);
/* With the thread's message. */
void request_fail_copying(carpool_request *request, int status);
void requests_fail_on_region(const carpool_region *region, bool parked_too, int code,
                             const char *reason);

/* For engine_unlock(), after the request has ended. */
void request_let_go(carpool_request *request);

/* Reads the link for a short while, or until the request ends. Takes the lock. */
void request_poll(carpool_request *request, instant deadline);

/* Copies one chunk of a request in the workers' queue, or does its atomic. Releases the lock
 * meanwhile. */
void worker_step(carpool_request *request);

/* Starts or wakes as many workers as the request can use. */
void workers_summon(carpool_request *request);

/* A marker stands for the work that was on a device's stream. Making one needs no lock; the second
 * takes it over, and has the request wait for that work. */
int marker_create(const char *device, void *stream, struct marker **created);
void marker_hold_up(struct marker *marker, carpool_request *request);
