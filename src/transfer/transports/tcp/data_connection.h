/* Data connections: a link's further sockets, on which bytes go straight to and from a region.
 *
 * A few threads serve those of all links. A thread decides under the engine's lock what a
 * connection moves next, and moves it without the lock, never blocking on the socket. Whoever ends
 * a request or a grant parts the connection from that memory: what it was sending is copied aside,
 * and what it was receiving is dropped. If its thread is moving it just then, the thread does that
 * when it is back; until then the request does not end, and the region counts a late use. */
#pragma once

#include "transfer/transports/tcp/flow.h"
#include "transfer/transports/tcp/tcp.h"

/* An access as it is on the wire, less its payload. */
typedef struct access_head {
    frame_header header;
    frame_range ranges[FRAME_RANGE_LIMIT];
} access_head;

typedef enum input_stage {
    INPUT_HEADER,
    INPUT_RANGES,
    INPUT_PAYLOAD,
} input_stage;

/* The registered memory that one of a data connection's flows uses. */
typedef struct borrowing {
    carpool_region *region;   /* NULL if there is none */
    carpool_request *request; /* NULL if the access is the peer's */
    uint16_t late;            /* if not 0, why it is to be parted once the thread is back */
} borrowing;

/* Leave for one of a data connection's flows to hold a piece of staging. */
typedef struct staging_permit {
    TAILQ_ENTRY(staging_permit) link;
    struct data_connection *data;
    bool sends, held, waits;
} staging_permit;

typedef struct data_connection {
    struct data_thread *thread;
    connection connection;
    TAILQ_ENTRY(data_connection) ready_link;
    bool ready;
    bool readable, writable; /* as far as the thread knows */

    carpool_peer
        *peer;   /* NULL once the link has ended; the thread then frees the data_connection */
    bool moving; /* the thread has the flows, outside the lock */
    flow out, in;
    borrowing out_memory, in_memory;
    staging_permit out_permit, in_permit;
    size_t set_aside; /* of `out`, and charged to the link */

    flight_queue output;  /* this side's accesses, and the peer's that are owed a reply */
    flight_queue flights; /* this side's accesses that have been sent */
    unsigned asked;       /* this side's that have no reply, sent or not */
    uint64_t asked_bytes;
    unsigned owed; /* replies */
    bool broken;

    tcp_access *sending;
    frame_header reply; /* that is being sent */
    input_stage stage;
    uint16_t refusal; /* of the write that is coming in */
    access_head head;
} data_connection;

/* The bytes that a reply takes while it is owed. */
static inline size_t owed_size(const frame_header *access) {
    return sizeof(tcp_access) +
           (access->kind == FRAME_READ ? access->count * sizeof(frame_range) : 0);
}

static inline tcp_access *access_take_first(flight_queue *queue) {
    flight *first = STAILQ_FIRST(queue);
    if (first)
        STAILQ_REMOVE_HEAD(queue, link);
    return (tcp_access *)first;
}

void data_connection_adopt(carpool_peer *peer, connection connection);
frame_handler on_data_connection;

/* Makes those of a link over a Unix socket. */
int data_connections_pass(carpool_peer *peer);

/* Deals out the link's bulk requests, as far as the connections have room. */
void data_connections_feed(carpool_peer *peer);

/* Parts them from the memory of failed requests, of grants that are fenced or gone, and of pages
 * that have been decommitted. */
void data_connections_let_go(carpool_peer *peer);
void data_connections_end(carpool_peer *peer);

/* The access is in no queue. */
void data_connection_finish(data_connection *data, tcp_access *access);

void data_threads_wake(carpool_engine *engine);

/* Gives the data connection to one of the engine's threads. */
int data_thread_add(carpool_engine *engine, unsigned index, data_connection *data);

/* Has its thread serve it. */
void data_connection_schedule(data_connection *data);

/* Moves up to a frame each way, releasing the lock meanwhile. Gives whether it can move more. */
bool data_connection_move(carpool_engine *engine, data_connection *data);

/* If this gives false, the data connection is served once it has the permit. */
bool staging_ask(staging_permit *permit);
void staging_let_go(staging_permit *permit);

/* Gives back what the outgoing flow was charged for. */
void data_connection_settle_output(data_connection *data);

/* For a thread that is back: does what data_connections_let_go() and data_connections_end() have
 * left to it. */
void data_connection_catch_up(data_connection *data);

/* Needs no lock. */
void data_connection_free(data_connection *data);
