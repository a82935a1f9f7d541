/* Transports: one table of operations for each way in which bytes reach a remote region. */
#pragma once

#include "transfer/region.h"

#define CHUNK_PIECES FRAME_RANGE_LIMIT

/* A part of a request, between one region and one remote. All offsets are in range. */
typedef struct chunk {
    const struct lane *lane;
    char *local;
    const carpool_remote *remote;
    bool write;
    bool streaming; /* the request is too large for the cache */
    uint64_t size;
    size_t count;
    carpool_span pieces[CHUNK_PIECES];
} chunk;

typedef struct transport {
    const char *name;

    /* Prepares a remote from its offer and fds. -ENOTSUP or -EPERM: this transport cannot serve it.
     */
    int (*attach)(carpool_remote *remote);
    void (*detach)(carpool_remote *remote); /* may be NULL */

    /* Copies on the calling thread, without the lock and inside both gates. NULL if the bytes go
     * through the link instead. */
    int (*move)(const chunk *chunk);
} transport;

extern const transport mapped_transport, copy_transport, tcp_transport;

/* A NULL name gives NULL, which stands for the fastest. Needs no lock. */
int transport_find(const char *name, const transport **found);

/* Attaches the link's forced transport, or else the first that can serve. */
int transport_attach(carpool_remote *remote);

/* Queues a frame for the link's next request. False if there is none, or no room in the window. */
bool tcp_frame_next(carpool_peer *peer);

/* Notes that the frame just queued awaits a reply. `chunk` is NULL for a notification. */
void flight_begin(carpool_request *request, const chunk *chunk);
bool flight_has_room(const carpool_peer *peer);
void flights_discard(carpool_peer *peer);

frame_handler on_access, on_reply;
