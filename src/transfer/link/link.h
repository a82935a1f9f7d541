/* A link is the main connection to one peer, and carries frames for the engine's services. A peer
 * handle is a counted reference to it. */
#pragma once

#include "base/fork.h"
#include "transfer/engine/engine.h"

typedef struct frame {
    STAILQ_ENTRY(frame) link;
    fd_list fds;
    size_t done;   /* bytes sent, from the header on; or received, of the body */
    bool paced;    /* made from a request; a link queues one of these at a time */
    bool deferred; /* it is the peer's, and goes to its handler again in the place of its reply */
    void (*on_gone)(
        void *context); /* if not NULL: the kernel has taken it, or the link has ended */
    void *context;
    frame_header header;
    char body[];
} frame;

typedef enum link_stage {
    LINK_AWAITS_HELLO,
    LINK_AWAITS_PROOF,
    LINK_OPEN,
    LINK_ENDED, /* the socket stays only while either side may still be copying */
} link_stage;

struct carpool_peer {
    /* These do not change once the link is open. */
    carpool_engine *engine;
    connection connection;
    int pidfd; /* or -1 */
    bool outgoing;
    bool accepted; /* and so counted in the engine's budget */
    struct ucred credentials;
    uint64_t incarnation;
    char address[ADDRESS_CAPACITY];
    const struct transport *forced;
    uint32_t flags_of_either, flags_of_both; /* of the two hellos */
    unsigned data_connection_limit;

    /* Services keep these up to date. */
    unsigned data_connections;
    const char *ungated_by; /* if not NULL, what lets the peer touch memory without a gate */
    unsigned waits;         /* requests and look-ups */
    uint64_t arrivals;      /* changes whenever bytes come */
    uint64_t notifications_sent, notifications_received;

    /* link.c */
    LIST_ENTRY(carpool_peer) link;
    task serving;
    bool scheduled;
    unsigned references; /* keep the memory */
    unsigned users;      /* keep the connection: handles, remotes, requests, notifications */
    link_stage stage;
    const char *end_reason; /* set as soon as the link is to end */
    unsigned stopping;      /* see link_begin_stopping() */
    instant since;
    uint64_t idle_after; /* see FRAME_IDLE */
    watch socket_watch, process_watch;
    bool watching_output, unwatched;
    bool paused;  /* it is not read until the program takes its notifications */
    bool hung_up; /* while paused, so that the rest must be read */

    struct { /* output.c */
        STAILQ_HEAD(, frame) output;
        size_t buffered; /* see link_charge() */
        bool send_failed, paced_queued;
    };
    struct {                 /* input.c */
        frame_header header; /* that is coming in */
        size_t header_done;
        fd_list header_fds;
        frame *input;
        size_t unplaced; /* bytes of its body, if it has a frame_placer */
        bool came_alone; /* the frame that is being handled, so no other's reply can join its own */
    };
    struct { /* watchdog.c */
        uint64_t arrivals_seen;
        unsigned silent_beats;
        bool watched;
        instant ends_at; /* if not 0 */
    };
    struct { /* muting.c */
        bool muted, asked;
        LIST_ENTRY(carpool_peer) muted_link;
        unsigned polled_run;
        instant polled_at, asked_at, heard_at;
        instant debt, neglect, neglect_ended_at;
    };

    max_align_t state[]; /* see STATE_OF() */
};

extern service link_service, watchdog_service;

/* One round of a link moves about this much, so that others get the lock and the thread. */
#define ROUND_BYTES FRAME_DATA_LIMIT
#define CALL_OVERHEAD (4 * KIB) /* what a system call counts as */

/* A reason for a link to end. */
#define OUT_OF_MEMORY "this process is out of memory"

/* Takes over the connection, even if it fails. The engine has the one reference. */
int link_create(carpool_engine *engine, connection connection, carpool_peer **created);

/* Ends a link in its handshake without a sign to the peer, and gives its connection. */
connection link_surrender(carpool_peer *peer);

void link_drop_reference(carpool_peer *peer);
void link_add_user(carpool_peer *peer);
void link_drop_user(carpool_peer *peer);

/* Defers a task that lets the services make progress on the link, and sends what it can. */
void link_schedule(carpool_peer *peer);

/* Fails the link's requests and closes its gates. `reason` must be a literal. */
void link_end(carpool_peer *peer, const char *reason);
/* The same, but deferred. */
void link_abandon(carpool_peer *peer, const char *reason);
/* The same, once it has read all that the peer has sent, even if it was paused. */
void link_give_up(carpool_peer *peer, const char *reason);
/* The end of its socket's input has come. */
void link_lose(carpool_peer *peer);
void link_close_if_drained(carpool_peer *peer);

/* Bracket a wait for copies to stop. Until then a link that has ended keeps its grants and its
 * socket, whose end would tell the peer that they have. */
void link_begin_stopping(carpool_peer *peer);
void link_finish_stopping(carpool_peer *peer);

/* Says which peer keeps memory from being released. */
int fail_mid_copy(const carpool_peer *peer);

/* Adds, changes or removes an entry of the engine's epoll set. It ignores an fd of -1. */
bool watch_change(carpool_engine *engine, int operation, int fd, watch *watch, uint32_t events);

/* Tells epoll what the link waits for now. */
void link_watch(carpool_peer *peer);
void link_set_paused(carpool_peer *peer, bool paused);
/* For a paused link whose peer has hung up or died, which would otherwise go unnoticed. */
void link_take_the_rest(carpool_peer *peer);

/* See muting.h. Whoever is going to sleep until a link brings something unmutes it. */
void link_set_muted(carpool_peer *peer, bool muted);
void link_unmute(carpool_peer *peer);
void links_unmute(carpool_engine *engine);

/* output.c. Queues a frame whose body the caller fills in before unlocking. NULL if the link is
 * ending. */
frame *link_queue(carpool_peer *peer, frame_header header);
frame *link_send(carpool_peer *peer, frame_header header, const void *body);

/* The same for a body in up to two parts. If nothing is queued, it goes straight to the socket.
 * It sets the header's size, and gives false if the link is ending. */
bool link_send_now(carpool_peer *peer, frame_header header, const struct iovec *body, size_t count);

/* Replaces the deferred frames with their replies: all, or the one that is to go next. */
__attribute__((cold, noinline)) void link_answer_deferred(carpool_peer *peer, bool all);

void link_flush(carpool_peer *peer);
void link_discard_output(carpool_peer *peer);
void frame_free(frame *frame);

/* input.c. The first gives whether anything came. */
bool link_receive(carpool_peer *peer);
void link_read_all(carpool_peer *peer);
void link_discard_input(carpool_peer *peer);

/* watchdog.c. The heartbeats last for as long as the link is waited for. */
void link_start_heartbeats(carpool_peer *peer);

/* Ends the link soon, unless the peer does so first. */
void link_expect_end(carpool_peer *peer);
