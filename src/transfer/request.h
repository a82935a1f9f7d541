/* A request moves each of its items in each of its lanes, a chunk at a time, and then sends its
 * notification. It waits in one queue at a time: the workers', or one of its link's. */
#pragma once

#include "base/error.h"
#include "transfer/transport.h"

/* Up to this, a request is copied by the thread that posts it. */
#define INLINE_BYTES (256 * KIB)

/* An item lies at offset + index * stride on each side, and has length * unit bytes. */
typedef struct lane {
    carpool_region *local;
    carpool_remote *remote;
    uint32_t ticket; /* for the remote's gate */
    uint64_t local_offset, local_stride;
    uint64_t remote_offset, remote_stride;
    uint64_t unit;
} lane;

struct carpool_request {
    carpool_engine *engine;
    instant deadline;
    _Atomic bool ended; /* released after `status` and `error` are final; read without the lock */
    bell bell;
    int status;
    char error[256];

    LIST_ENTRY(carpool_request) link;
    SLIST_ENTRY(carpool_request) ended_link;
    TAILQ_ENTRY(carpool_request) queue_link;
    request_queue *queue;
    unsigned references;
    unsigned copying; /* chunks on threads, which touch local memory */
    unsigned flying;  /* frames, which do not */
    bool applied;     /* only the notification is left */

    /* The link and the lanes are referenced until it ends. */
    carpool_peer *peer;
    bool write;
    uint64_t size;
    const void *notify; /* NULL once it is sent */
    size_t notify_size;
    size_t lane_count, item_count;
    carpool_span *items; /* none is empty */
    size_t next_lane, next_item;
    uint64_t next_byte;
    lane lanes[];
};

/* What a request that completed without an allocation points to. */
extern carpool_request request_completed;

/* Takes the lock. The request is checked and filled in. */
void request_start(carpool_request *request);

/* Moves it to the queue for its next step, or ends it. Call after any change. */
void request_advance(carpool_request *request);

/* These two fail a request whose deadline has passed. */
bool request_is_live(carpool_request *request);
carpool_request *request_first_live(request_queue *queue);

/* Only for a request in the workers' queue or a data queue. */
void request_take_chunk(carpool_request *request, uint64_t limit, chunk *chunk);

/* Bracket a frame's flight. */
void request_take_off(carpool_request *request);
void request_land(carpool_request *request);

/* The first failure counts. The request ends once no thread is copying for it. */
void request_fail(carpool_request *request, int code, const char *format, ...) PRINTF_LIKE(3);
void request_fail_disconnected(carpool_request *request);
/* The region's owner refused with `code`; or, if that is 0, one of the lane's gates did. */
void request_fail_refused(carpool_request *request, const lane *lane, int code);
void requests_fail_on_region(const carpool_region *region);

/* For engine_unlock(), after the request has ended. */
void request_let_go(carpool_request *request);

/* Copies one chunk of a request in the workers' queue, releasing the lock meanwhile. */
void worker_copy_chunk(carpool_request *request);

/* Starts or wakes as many workers as the request can use. */
void workers_summon(carpool_request *request);
