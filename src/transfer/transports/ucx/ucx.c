/* The table of the ucx transport, and who may use it. */
#include "transfer/transports/ucx/ucx.h"

#include <unistd.h>

static void start(carpool_engine *engine) {
    ucx_engine *own = ucx_engine_of(engine);
    *own = (ucx_engine){.has_rdma = ucx_finds_rdma(), .sessions = {.total = 8192, .little = 1}};
    TAILQ_INIT(&own->ready);
}

static void stop(carpool_engine *engine) {
    poller_wake(&ucx_engine_of(engine)->poller);
}

/* UCX trusts a peer with the whole process. So it is refused to another user, and to a process on
 * this machine that has not shown its user by coming to the Unix socket. */
static uint32_t hello_flags(const carpool_engine *engine, const connection *connection,
                            const transport *forced) {
    struct ucred who = {0};
    bool untrusted = connection->local
                         ? unix_credentials(connection->fd, &who) < 0 || who.uid != geteuid()
                         : tcp_is_to_self(connection->fd);
    if (untrusted || engine->encrypts || (forced && forced != &ucx_transport))
        return HELLO_REFUSES_UCX;
    return (forced ? HELLO_WANTS_UCX : 0) |
           (ucx_engine_of(engine)->has_rdma && !connection->local ? HELLO_RDMA : 0);
}

static void open_link(carpool_peer *peer) {
    ucx_link_of(peer)->peer = peer;
    TAILQ_INIT(&ucx_link_of(peer)->queue);
}

static void progress(carpool_peer *peer) {
    if (!TAILQ_EMPTY(&ucx_link_of(peer)->queue))
        ucx_schedule(peer);
}

static void submit(carpool_request *request) {
    if (request_enqueue(request, &ucx_link_of(request->peer)->queue))
        ucx_schedule(request->peer);
}

/* A peer that has answered a suspension no longer waits for a key. */
static void fence(grant *grant) {
    ucx_grant_of(grant)->asks_key &= grant->stage != GRANT_SUSPENDED;
}

transport ucx_transport = {
    .service = {.sizes = {[OF_ENGINE] = sizeof(ucx_engine),
                          [OF_LINK] = sizeof(ucx_link),
                          [OF_REGION] = 2 * sizeof(ucx_exposure *),
                          [OF_GRANT] = sizeof(ucx_grant),
                          [OF_REMOTE] = sizeof(ucx_remote *)},
                .handlers = {[FRAME_ASK_KEY] = on_ask_key,
                             [FRAME_KEY] = on_key,
                             [FRAME_WINDOW_KEY] = on_key,
                             [FRAME_TO_WINDOW] = on_window_job,
                             [FRAME_FROM_WINDOW] = on_window_job,
                             [FRAME_WINDOW_DONE] = on_window_done},
                .start = start,
                .stop = stop,
                .open_link = open_link,
                .progress = progress,
                .end_link = ucx_end},
    .name = "ucx",
    .has_own_network = true,
    .chunk_limit = WINDOW_SLOT_SIZE,
    .hello_flags = hello_flags,
    .fence = fence,
    .withdraw = ucx_conceal,
    .attach = ucx_attach,
    .detach = ucx_detach,
    .submit = submit,
    .cancel = ucx_cancel,
};
