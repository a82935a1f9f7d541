/* A service is one of the things that run over an engine's links: look-ups, notifications, each
 * transport and so on. Links know them only through this table, and each has private state. */
#pragma once

#include "base/util.h"
#include "protocol/peer_protocol.h"

#include <carpool.h>

#define MAX_SERVICES 24

struct frame;
struct transport;

/* It gives false for a frame that breaks the protocol. */
typedef bool frame_handler(carpool_peer *peer, struct frame *frame);

/* For a kind of frame whose body is received straight into its place: gives that, before each part
 * of it. NULL ends the link. The handler then gets the frame without a body. */
typedef char *frame_placer(carpool_peer *peer, const frame_header *header);

typedef enum state_owner {
    OF_ENGINE,
    OF_LINK,
    OF_REGION,
    OF_GRANT,
    OF_REMOTE,
    STATE_OWNERS,
} state_owner;

/* Any function may be NULL. */
typedef struct service {
    /* Of its state in each such object, which begins as zeros. transports/list.c sets the offsets.
     */
    size_t sizes[STATE_OWNERS], offsets[STATE_OWNERS];
    frame_handler *handlers[FRAME_KINDS];
    frame_placer *placers[FRAME_KINDS];

    void (*start)(carpool_engine *engine);
    /* The engine has closed, and its links have ended. The service's threads must return. */
    void (*stop)(carpool_engine *engine);

    void (*open_link)(carpool_peer *peer);
    /* After link_schedule(), unless the link is ending. */
    void (*progress)(carpool_peer *peer);
    /* The socket has room: queues a frame, or gives false. */
    bool (*next_frame)(carpool_peer *peer);
    /* Whether it waits for the peer, which must then answer heartbeats. */
    bool (*is_waiting)(const carpool_peer *peer);
    void (*end_link)(carpool_peer *peer);
    /* After that, until it gives true: lets go of what the peer no longer uses; all, if it is gone.
     */
    bool (*release_link)(carpool_peer *peer, bool gone);
} service;

#define STATE_OF(owner, object, service)                                                           \
    ((void *)((char *)(object)->state + (service).offsets[owner]))

/* Each list ends with NULL. */
typedef struct service_set {
    const service *all[MAX_SERVICES];
    const service *senders[MAX_SERVICES];      /* those with `progress` or `next_frame` */
    const struct transport *const *transports; /* fastest first */
    const struct transport *fallback;          /* the last, which serves any link */
    frame_handler *handlers[FRAME_KINDS];
    frame_placer *placers[FRAME_KINDS];
    size_t sizes[STATE_OWNERS];
} service_set;

/* Calls a function of each service or transport in a list that has it. */
#define CALL_EACH(list, function, ...)                                                             \
    for (__typeof__(&*(list)) each_ = (list); *each_; each_++)                                     \
        if ((*each_)->function)                                                                    \
    (*each_)->function(__VA_ARGS__)
