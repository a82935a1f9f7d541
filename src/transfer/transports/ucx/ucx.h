/* The transport for RDMA. The link still carries look-ups, fences, atomics and notifications.
 *
 * What UCX has been given cannot be taken back, and the target cannot refuse it. So a fence waits
 * for the peer's answer, and each link has a worker of its own, whose closing stops everything on
 * it. One thread runs them all, under the engine's lock except to set things up; a task closes
 * each. Unless they say otherwise, these functions run on that thread. */
#pragma once

#include "transfer/request/request.h"
#include "transfer/transports/ucx/plugin.h"

extern transport ucx_transport;

typedef struct ucx_link {
    carpool_peer *peer;
    request_queue queue;
    struct ucx_session *session; /* NULL once the link has ended, although its worker may be open */
    TAILQ_ENTRY(ucx_link) link;
    bool ready;    /* it is in the thread's queue, with a reference */
    bool has_keys; /* to give or to unpack */
} ucx_link;

typedef struct ucx_engine {
    bool has_rdma, has_thread;
    poller poller;
    TAILQ_HEAD(, ucx_link) ready;
    budget sessions;
    timer give_up_timer;
} ucx_engine;

typedef struct ucx_session {
    carpool_peer *peer;
    task closing;
    const ucx_plugin *plugin;
    ucx_context *context;
    ucx_worker *worker;
    ucx_bytes address;
    int fd;
    instant busy_at;
    /* A remote opens only once UCX has connected. So a peer that it cannot reach gets tcp, and no
     * link is closed half-way through, which makes UCX 1.13 abort at the other end. */
    ucx_batch *first_write;
    bool connected;
    bool has_unpacked;       /* a key, which any thread may then forget */
    bool is_kept;            /* it is in use outside the lock, so it cannot be closed yet */
    const char *unreachable; /* why */
    STAILQ_HEAD(, ucx_flight) flights;
    uint64_t flight_bytes;
    unsigned flight_count;

    /* See window.c. */
    char *window;
    ucx_memory *window_memory;
    ucx_bytes window_key;
    uint64_t slots_taken, slots_freed;     /* by this side's flights, which end in order */
    struct window_job *jobs[WINDOW_SLOTS]; /* the peer's */
    size_t last_job;
} ucx_session;

/* A region as one of the two contexts has it. */
typedef struct ucx_exposure {
    const ucx_plugin *plugin;
    ucx_memory *memory; /* NULL if UCX cannot reach it */
    ucx_bytes key;
    char problem[128];
} ucx_exposure;

/* A remote's attachment. */
typedef struct ucx_remote {
    bool arrived, done;
    bool has_window; /* the address and the key are of the owner's window, not of the region */
    int status;
    char reason[160];
    uint64_t address;
    ucx_key *key; /* valid while the link has its session */
    size_t address_size;
    char *body; /* of the FRAME_KEY, until it is unpacked */
} ucx_remote;

static inline ucx_engine *ucx_engine_of(const carpool_engine *engine) {
    return STATE_OF(OF_ENGINE, engine, ucx_transport.service);
}

static inline ucx_link *ucx_link_of(const carpool_peer *peer) {
    return STATE_OF(OF_LINK, peer, ucx_transport.service);
}

/* There are two, indexed by ucx_is_asked_for(). */
static inline ucx_exposure **exposures_of(const carpool_region *region) {
    return STATE_OF(OF_REGION, region, ucx_transport.service);
}

static inline ucx_remote **attachment_of(const carpool_remote *remote) {
    return STATE_OF(OF_REMOTE, remote, ucx_transport.service);
}

typedef struct ucx_grant {
    bool asks_key, takes_window;
} ucx_grant;

static inline ucx_grant *ucx_grant_of(const grant *grant) {
    return STATE_OF(OF_GRANT, grant, ucx_transport.service);
}

/* Then it may use its software transports too, and not only RDMA. */
static inline bool ucx_is_asked_for(const carpool_peer *peer) {
    return (peer->flags_of_either & (HELLO_WANTS_UCX | HELLO_REFUSES_UCX)) == HELLO_WANTS_UCX;
}

static inline bool ucx_is_allowed(const carpool_peer *peer) {
    return ucx_is_asked_for(peer) ||
           (!(peer->flags_of_either & HELLO_REFUSES_UCX) && (peer->flags_of_both & HELLO_RDMA));
}

/* On any thread. The first has the thread look at a link. The rest are for the table. */
void ucx_schedule(carpool_peer *peer);
void ucx_end(carpool_peer *peer);
void ucx_conceal(carpool_region *region);
int ucx_attach(carpool_remote *remote, instant deadline);
void ucx_detach(carpool_remote *remote);
void ucx_cancel(carpool_request *request);
frame_handler on_ask_key, on_key, on_window_job, on_window_done;

/* These need no lock. The last loads the plugin, and gives the process's context. */
bool ucx_finds_rdma(void);
bool ucx_finds_direct_rdma(const char *kind); /* to a kind of card */
int ucx_load(bool software, const ucx_plugin **plugin, ucx_context **context);

/* These release the lock, after which the link may have ended. The second needs a session, and
 * gives NULL if there is no memory. */
int ucx_open_session(carpool_peer *peer);
const ucx_exposure *ucx_expose(carpool_peer *peer, carpool_region *region);

/* These release and take the lock, around a use of the session. The link may end meanwhile. */
void ucx_step_out(ucx_session *session);
void ucx_step_in(ucx_session *session);

/* window.c. The first two release the lock. The second does one of the peer's jobs, if there is
 * any. The last two need no lock; a NULL card stands for the host. */
int window_open(ucx_session *session);
bool window_serve(ucx_session *session);
void window_close(ucx_session *session);
int window_copy(const device *card, const struct iovec *parts, size_t count, char *slot,
                bool gather);

static inline char *window_own_slot(const ucx_session *session, uint64_t slot) {
    return session->window + (WINDOW_SLOTS + slot) * WINDOW_SLOT_SIZE;
}

/* Makes the session's first key, and with it the connection, which can take long. It releases the
 * lock, after which the link may have ended, and the session with it. Gives why it failed, or NULL.
 */
const char *ucx_connect(ucx_session *session, const char *body, size_t address_size, ucx_key **key);

/* Gives or unpacks one key. False if none is left. It may release the lock. */
bool ucx_serve_key(carpool_peer *peer);

/* Finishes and posts what it can, and gives whether it did. It may release the lock. */
bool ucx_serve_flights(carpool_peer *peer);

/* For the task that closes the worker: before that, without the lock; and after it, with the lock,
 * which it may release. */
void ucx_drain_flights(const ucx_session *session);
void ucx_drop_flights(ucx_session *session);
