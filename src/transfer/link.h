/* A link is the connection to one peer; a peer handle is a counted reference to it. */
#pragma once

#include "transfer/engine.h"

typedef struct frame {
    STAILQ_ENTRY(frame) link;
    fd_list fds;
    size_t done;              /* bytes sent or received, from the header on */
    bool paced;               /* made from a request; a link queues one of these at a time */
    carpool_request *request; /* if any: waits for the kernel to take the frame */
    frame_header header;
    char body[];
} frame;

typedef enum link_state {
    LINK_AWAITS_HELLO,
    LINK_AWAITS_PROOF,
    LINK_OPEN,
    LINK_ENDED, /* the socket stays only while the peer may be inside one of our gates */
} link_state;

struct carpool_peer {
    /* These do not change once the link is open. */
    carpool_engine *engine;
    bool outgoing;
    bool local; /* a Unix socket */
    struct ucred credentials;
    uint64_t incarnation;
    char address[ADDRESS_CAPACITY];
    const struct transport *forced;

    LIST_ENTRY(carpool_peer) link;
    SLIST_ENTRY(carpool_peer) serve_link;
    bool attended;       /* in the engine's peers_to_serve */
    unsigned references; /* keep the memory */
    unsigned users;      /* keep the connection: handles, remotes, requests, notifications */
    link_state state;
    const char *end_reason; /* set as soon as the link is to end */
    instant since;
    uint8_t transcript[PROOF_SIZE];

    watch socket;
    watch process; /* a pidfd, if there is one */
    bool watching_output;
    bool send_failed;
    bool paced_queued;
    STAILQ_HEAD(, frame) output;
    size_t output_size;
    frame *input;

    /* What this side has of the other's regions, and what it gave. */
    void *remotes;
    LIST_HEAD(, carpool_remote) remote_list;
    uint64_t last_grant;
    uint64_t changes; /* FRAME_CHANGEDs received */
    bell lookup_bell;
    void *grants;
    LIST_HEAD(, grant) grant_list;
    size_t grant_count;
    bool awaits_change;

    request_queue data_queue;   /* requests with chunks to frame */
    request_queue notify_queue; /* requests with only their notification left */
    STAILQ_HEAD(, flight) flights;
    uint64_t flight_cost;

    uint64_t credit;      /* what this side may still spend on notifications */
    uint64_t credit_used; /* by the other side, and not given back */
    uint64_t credit_due;  /* the part of that which the program has taken */
    uint64_t notifications_sent;
    uint64_t notifications_received;
    uint64_t idle_after; /* see FRAME_IDLE */
};

/* Takes over the fd, even if it fails. The engine has the one reference. */
int link_create(carpool_engine *engine, int fd, bool local, carpool_peer **created);

void link_add_user(carpool_peer *peer);
void link_drop_user(carpool_peer *peer);

/* Has engine_unlock() call link_serve(), which sends what it can and drops that reference. */
void link_attend(carpool_peer *peer);
void link_serve(carpool_peer *peer);

/* Fails the link's requests and closes its gates. `reason` must be a literal. */
void link_end(carpool_peer *peer, const char *reason);
/* The same, but left to engine_unlock(). */
void link_abandon(carpool_peer *peer, const char *reason);
/* The end of the stream has come. */
void link_lose(carpool_peer *peer);
void link_close_if_drained(carpool_peer *peer);

/* Says which peer keeps memory from being released. */
int fail_mid_copy(const carpool_peer *peer);

/* Queues a frame whose body the caller fills in before unlocking. NULL if the link is ending. */
frame *link_queue(carpool_peer *peer, frame_header header);
frame *link_send(carpool_peer *peer, frame_header header, const void *body);

void link_flush(carpool_peer *peer);
void link_receive(carpool_peer *peer);
void link_discard_frames(carpool_peer *peer);

/* Handlers of frames give false for one that breaks the protocol. */
typedef bool frame_handler(carpool_peer *peer, frame *frame);

void handshake_accept(carpool_engine *engine, int fd, bool local);
frame_handler on_hello, on_proof, on_idle;
