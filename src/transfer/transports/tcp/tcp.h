/* The transport that serves any link. The region's owner checks each access. Small requests and
 * atomics travel on the link (small.c), as do bundles (bundle.c); and larger ones on data
 * connections (data_connection.h). */
#pragma once

#include "transfer/transports/tcp/access.h"

extern transport tcp_transport;

typedef struct tcp_engine {
    struct data_thread *threads[MAX_DATA_CONNECTIONS];
    unsigned next_thread;
    budget staging[2]; /* pieces, for receiving and for sending */
    TAILQ_HEAD(, staging_permit) staging_queues[2];
} tcp_engine;

typedef struct tcp_link {
    request_queue small, bulk;
    unsigned deferred_reads; /* of the peer's, in the link's output */
    bool interleaves;        /* it has written behind those, so deferring reads is in vain */
    bool access_applied;     /* the last that the peer made on the link */
    unsigned first_thread;
    struct data_connection *connections[2 * MAX_DATA_CONNECTIONS];
    unsigned staging[2];
} tcp_link;

static inline tcp_engine *tcp_engine_of(const carpool_engine *engine) {
    return STATE_OF(OF_ENGINE, engine, tcp_transport.service);
}

static inline tcp_link *tcp_link_of(const carpool_peer *peer) {
    return STATE_OF(OF_LINK, peer, tcp_transport.service);
}

/* Queues a frame for the link's next small request. False if there is none, or no room. */
bool small_next_frame(carpool_peer *peer);
void small_send_early(carpool_request *request);

/* Accesses on a link are applied in order, so call this before one changes memory. */
void small_catch_up_on_reads(carpool_peer *peer);

frame_handler on_access, on_atomic;
