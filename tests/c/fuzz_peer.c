/* A libFuzzer target for all that an engine reads from a peer that has the secret.
 *
 * An input is a list of steps, each of which sends bytes on the link or on a data connection, or
 * has the engine fence or post. Most steps build a frame from a few small numbers, so that the
 * fuzzer soon gets past the checks of sizes. The sanitizers guard the regions' bounds. */
#include "base/fork.h"
#include "fuzz.h"
#include "transfer/link/limits.h"
#include "transfer/request/notification.h"
#include "transfer/transports/tcp/data_connection.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SIZE 200
#define LARGE (40 * KIB)

typedef struct session {
    carpool_peer *peer;
    int link, data;
    carpool_remote *remote;
} session;

static carpool_engine *engine;
static carpool_region *writable, *sealed, *landing;
static char *sealed_bytes;

static uint64_t take_number(input *in) {
    static const uint64_t edges[] = {LARGE, MIB, MIB + 1, UINT32_MAX, INT64_MAX, UINT64_MAX - 3};
    uint8_t byte = input_take(in);
    return byte < 250 ? byte : edges[byte - 250];
}

static carpool_region *add_region(const char *name, carpool_access access, char *bytes,
                                  size_t size) {
    carpool_region *region = NULL;
    carpool_region_options options = {sizeof options, .name = name, .access = access};
    REQUIRE(carpool_region_register(engine, bytes, size, &options, &region) == 0);
    return region;
}

static void set_up(void) {
    static char secret[] = "CARPOOL_SECRET_FILE=/proc/version";
    putenv(secret);
    REQUIRE(carpool_engine_create(NULL, &engine) == 0);
    writable = add_region("w", CARPOOL_READ_WRITE, calloc(1, SIZE), SIZE);
    sealed = add_region("r", CARPOOL_READ, sealed_bytes = calloc(1, SIZE), SIZE);
    landing = add_region(NULL, CARPOOL_READ, calloc(1, LARGE), LARGE);
}

static void send_frame(int fd, frame_header header, const void *body) {
    socket_send(fd, &header, sizeof header, NULL);
    socket_send(fd, body, header.size, NULL);
}

/* Until the engine has read all that it will. */
static void settle(const session *own) {
    static char rubbish[64 * KIB];
    for (bool busy = true; busy;) {
        engine_lock(engine);
        busy = !own->peer->end_reason && link_receive(own->peer);
        for (unsigned i = 0; i < own->peer->data_connections; i++)
            busy |= tcp_link_of(own->peer)->connections[i]->ready ||
                    tcp_link_of(own->peer)->connections[i]->moving;
        engine_pause(engine);
        engine_release(engine);
        busy |= socket_receive(own->link, rubbish, sizeof rubbish, NULL) > 0;
        busy |= socket_receive(own->data, rubbish, sizeof rubbish, NULL) > 0;
    }
}

/* As after a handshake over TCP, with both regions looked up and one of the peer's open. */
static void begin(session *own, size_t ballast) {
    int link[2], data[2];
    REQUIRE(unix_pair(link) == 0 && unix_pair(data) == 0);
    *own = (session){.link = link[1], .data = data[1]};
    engine_lock(engine);
    REQUIRE(link_create(engine, (connection){.fd = link[0]}, &own->peer) == 0);
    carpool_peer *peer = own->peer;
    peer->stage = LINK_OPEN;
    peer->buffered = ballast;
    link_add_user(peer);
    data_connection_adopt(peer, (connection){.fd = data[0]});
    REQUIRE(remote_create(peer, "", &own->remote) == 0);
    own->remote->offer = (grant_offer){LARGE, .flags = OFFER_WRITABLE | OFFER_SUSPENDS};
    own->remote->transport = &tcp_transport;
    own->remote->answered = own->remote->attached = true;
    engine_release(engine);
    send_frame(own->link, (frame_header){FRAME_LOOKUP, .size = 1, .grant = 1}, "w");
    send_frame(own->link, (frame_header){FRAME_LOOKUP, .size = 1, .grant = 2}, "r");
    settle(own);
}

static void send_built_frame(int fd, input *in) {
    static uint64_t body[LARGE / 8 + 64];
    frame_header header = {.kind = input_take(in) % (FRAME_KINDS + 1)};
    uint8_t small = input_take(in);
    header.grant = small & 3;
    header.value = small >> 2 & 1;
    header.count = small >> 3 & 3;
    header.status = small >> 5 == 7 ? input_take(in) : 0;
    uint64_t size = header.count * sizeof(frame_range);
    for (size_t i = 0; i < 6; i++) {
        body[i] = take_number(in);
        size += header.kind == FRAME_WRITE && i % 2 && i < 2 * header.count ? body[i] : 0;
    }
    body[3] |= header.kind == FRAME_ATOMIC ? (uint64_t)input_take(in) << 8 : 0;
    header.size = (uint32_t)MIN(size + take_number(in), sizeof body);
    send_frame(fd, header, body);
}

static void send_bundle(int fd, input *in) {
    char body[4 * (sizeof(bundle_entry) + 255)] = {0};
    uint8_t small = input_take(in);
    frame_header header = {FRAME_BUNDLE, .value = small & 1};
    for (int i = 0; i <= (small >> 1 & 3); i++) {
        uint8_t bits = input_take(in);
        bundle_entry entry = {bits & 3, .kind = 1 + (bits >> 2 & 3), .operation = bits >> 5};
        entry.offset = take_number(in);
        entry.length = bits & 16 ? 8 : (uint32_t)take_number(in);
        memcpy(body + header.size, &entry, sizeof entry);
        header.size += sizeof entry + (entry.kind == ENTRY_PUT   ? MIN(entry.length, 255)
                                       : entry.kind == ENTRY_GET ? 0
                                                                 : 8);
    }
    send_frame(fd, header, body);
}

static void post(const session *own, uint8_t kind) {
    carpool_request *request = NULL;
    carpool_atomic signal = {own->remote, .operation = CARPOOL_ADD};
    carpool_request_options options = {sizeof options, .notify = kind & 4 ? "" : NULL,
                                       .signal = kind & 8 ? &signal : NULL};
    REQUIRE((kind & 1 ? carpool_peer_write : carpool_peer_read)(
                own->peer, landing, own->remote, &(carpool_span){.length = kind & 2 ? LARGE : 8}, 1,
                &options, &request) == 0);
    if (kind & 16)
        carpool_request_cancel(request);
    carpool_request_close(request);
}

static void take_step(const session *own, input *in) {
    uint8_t step = input_take(in);
    int fd = step & 1 ? own->data : own->link;
    if ((step >> 1) % 8 == 0) {
        size_t size = input_take(in);
        size = MIN(size, in->size);
        socket_send(fd, in->bytes, size, NULL);
        *in = (input){in->bytes + size, in->size - size};
    } else if ((step >> 1) % 8 == 1) {
        post(own, input_take(in));
    } else if ((step >> 1) % 8 == 2) {
        carpool_region_fence(step & 1 ? writable : sealed, NULL, 0);
    } else if ((step >> 1) % 8 == 3) {
        send_bundle(fd, in);
    } else {
        send_built_frame(fd, in);
    }
    settle(own);
}

static bool holds_nothing(void) {
    return LIST_EMPTY(&engine->peers) && LIST_EMPTY(&engine->requests) && !engine->buffers.used &&
           !grants_in_use(engine) && !notifications_cost(engine);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    if (!engine)
        set_up();
    session own;
    bool crowded =
        size % 2; /* as if this link and others had much unread, so that reads are put off */
    engine_lock(engine);
    engine->buffers.used += crowded * GIB;
    engine_release(engine);
    begin(&own, crowded * OWN_BUFFERS);
    for (input in = {bytes, size}; in.size;)
        take_step(&own, &in);
    engine_lock(engine);
    engine->buffers.used -= crowded * GIB;
    engine_release(engine);
    carpool_peer_disconnect(own.peer);
    carpool_remote_close(own.remote);
    carpool_peer_close(own.peer);
    fd_close(&own.link);
    fd_close(&own.data);
    for (carpool_notification *each = NULL; carpool_notification_receive(engine, 0, &each) == 0;)
        carpool_notification_close(each);
    REQUIRE(memcmp(sealed_bytes, (char[SIZE]){0}, SIZE) == 0);
    engine_lock(engine);
    instant deadline =
        clock_now() + 30 * SECOND; /* a data connection's thread may be yet to come back */
    for (unsigned round = 0; !holds_nothing();)
        REQUIRE(engine_backoff(engine, &round, deadline) == 0);
    engine_release(engine);
    return 0;
}
