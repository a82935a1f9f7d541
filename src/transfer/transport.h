/* A transport is one way in which bytes reach a remote region. The rest of src/transfer knows it
 * only through this table. docs/architecture.md says how to add one. */
#pragma once

#include "transfer/link/link.h"

struct chunk;
struct grant;

/* Only `name`, `attach` and `submit` are required. */
typedef struct transport {
    service service; /* its state, its frames, its progress and its teardown */
    const char *name;
    bool stays_on_machine; /* it needs the link to be a Unix socket */
    bool keeps_tcp;        /* if it is forced, no Unix socket replaces the link's TCP connection */
    bool maps;             /* it sets the remote's address, and atomics are done there */
    bool has_own_network;  /* whose bytes no link carries, or encrypts */
    uint64_t chunk_limit;  /* in bytes */

    /* What it adds to this side's hello. Needs no lock. */
    uint32_t (*hello_flags)(const carpool_engine *engine, const connection *connection,
                            const struct transport *forced);
    /* For the fallback: takes over one of the link's data connections, or abandons the link. */
    void (*adopt)(carpool_peer *peer, connection connection);

    /* The region's owner calls these on every transport, since the peer chooses. */

    /* The region is being registered, or has woken. It may release the lock. */
    void (*prepare)(carpool_region *region);
    /* Adds what the peer needs to attach. If the offer has OFFER_GATE, the peer is trusted. */
    int (*offer)(const struct grant *grant, grant_offer *offer, fd_list *fds);
    /* The grant has a new ticket or state, or is gone: accesses that it no longer allows must stop.
     */
    void (*fence)(struct grant *grant);
    /* Nothing uses the region's memory, which is about to go. It may step out of the lock. */
    void (*withdraw)(carpool_region *region);

    /* The other side calls these. The first three may release the lock. */

    /* From the remote's offer and fds. -ENOTSUP or -EPERM: the next transport is tried. */
    int (*attach)(carpool_remote *remote, instant deadline);
    /* After that: makes the first transfer as fast as later ones. */
    void (*warm_up)(carpool_remote *remote);
    void (*detach)(carpool_remote *remote);

    /* The most bytes that a request may have for it to be sent on the link itself, just now. */
    uint64_t (*small_limit)(const carpool_peer *peer);
    /* The request's next bytes, or its atomic, are for this transport. It calls request_enqueue(),
     * since this comes again after each change of the request. */
    void (*submit)(carpool_request *request);
    /* Before a new request's first `submit`: sends it now if it can, so that the rest of posting
     * overlaps with its journey. */
    void (*send_early)(carpool_request *request);
    /* On every transport: the request has failed, and must soon stop touching local memory. */
    void (*cancel)(carpool_request *request);
    /* For one that submits to the workers: copies, without the lock and inside both gates. */
    int (*move)(const struct chunk *chunk);
} transport;

/* These are in transports/list.c, the one file that names them all, and need no lock. A NULL name
 * gives NULL, which stands for the fastest. */
int transport_find(const char *name, const transport **found);
int transport_check(const carpool_engine *engine, const transport *forced);
const service_set *services_list(void);
