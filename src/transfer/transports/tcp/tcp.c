/* The table of the tcp transport. */
#include "transfer/transports/tcp/data_connection.h"

/* Larger requests go on the data connections; so do those from the lower size, under load. */
#define LINK_BYTES (32 * KIB)
#define BUSY_LINK_BYTES ORDERED_BYTES
#define BUSY_LINK (128 * KIB)

static void start(carpool_engine *engine) {
    tcp_engine *own = tcp_engine_of(engine);
    for (size_t i = 0; i < COUNT_OF(own->staging); i++) {
        own->staging[i] = (budget){.total = 256, .little = 1};
        TAILQ_INIT(&own->staging_queues[i]);
    }
}

static void open_link(carpool_peer *peer) {
    TAILQ_INIT(&tcp_link_of(peer)->small);
    TAILQ_INIT(&tcp_link_of(peer)->bulk);
}

static uint32_t hello_flags(const carpool_engine *engine, const connection *connection,
                            const transport *forced) {
    (void)engine, (void)connection, (void)forced;
    return HELLO_BUNDLES;
}

static int attach(carpool_remote *remote, instant deadline) {
    (void)deadline;
    carpool_peer *peer = remote->peer;
    return peer->connection.local && !peer->data_connections ? data_connections_pass(peer) : 0;
}

static uint64_t small_limit(const carpool_peer *peer) {
    if (!peer->data_connections)
        return UINT64_MAX;
    return replies_cost(peer) > BUSY_LINK ? BUSY_LINK_BYTES : LINK_BYTES;
}

static void submit(carpool_request *request) {
    tcp_link *own = tcp_link_of(request->peer);
    bool bulk = request->bulk && request_has_bytes_left(request);
    if (request_enqueue(request, bulk ? &own->bulk : &own->small))
        link_schedule(request->peer);
}

static void cancel(carpool_request *request) {
    if (request->bulk && request->pending)
        data_connections_let_go(request->peer);
}

static void fence(grant *grant) {
    data_connections_let_go(grant->peer);
}

transport tcp_transport = {
    .service = {.sizes = {[OF_ENGINE] = sizeof(tcp_engine), [OF_LINK] = sizeof(tcp_link)},
                .handlers = {[FRAME_READ] = on_access,
                             [FRAME_WRITE] = on_access,
                             [FRAME_ATOMIC] = on_atomic,
                             [FRAME_DATA_CONNECTION] = on_data_connection},
                .start = start,
                .stop = data_threads_wake,
                .open_link = open_link,
                .progress = data_connections_feed,
                .next_frame = small_next_frame,
                .end_link = data_connections_end},
    .name = "tcp",
    .keeps_tcp = true,
    .chunk_limit = LARGE_ACCESS_LIMIT,
    .hello_flags = hello_flags,
    .adopt = data_connection_adopt,
    .fence = fence,
    .attach = attach,
    .small_limit = small_limit,
    .submit = submit,
    .send_early = small_send_early,
    .cancel = cancel,
};
