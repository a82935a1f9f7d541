/* A libFuzzer target for a connection's start, with and without TLS.
 *
 * A real client shakes hands with an engine, looks up a region and writes to it. The input says
 * what happens to each flight on its way, in both directions, and may spoil the client's frames. */
#include "fuzz.h"
#include "transfer/handshake.h"
#include "transfer/link/link.h"

#include <errno.h>
#include <string.h>

#define WORD UINT64_C(0x1122334455667788)

typedef struct session {
    input in;
    carpool_engine *engine;
    carpool_peer *peer;
    connection client;
    int near, far; /* the two ends of whoever is in between */
    bool is_altered, has_opened;
} session;

static carpool_engine *engines[2]; /* the second encrypts */
static uint64_t word;

static void set_up(void) {
    static char secret[] = "CARPOOL_SECRET_FILE=/proc/version";
    putenv(secret);
    for (int i = 0; i < 2; i++) {
        carpool_engine_options options = {sizeof options, .encrypt = i};
        carpool_region_options named = {sizeof named, .name = "w", .access = CARPOOL_READ_WRITE};
        static carpool_region *regions[2];
        REQUIRE(carpool_engine_create(&options, &engines[i]) == 0);
        REQUIRE(carpool_region_register(engines[i], &word, sizeof word, &named, &regions[i]) == 0);
    }
}

/* Most choices leave the bytes alone, so that most runs get far. `bytes` has room for 256 more. */
static size_t spoil(session *own, uint8_t *bytes, size_t size) {
    uint8_t choice = input_take(&own->in);
    if (choice < 224 || !size)
        return size;
    size_t at = input_take(&own->in);
    at = (at | (size_t)input_take(&own->in) << 8) % size;
    own->is_altered = true;
    if (choice % 4 == 0)
        return at;
    if (choice % 4 == 1) {
        size_t added = MIN(own->in.size, 256);
        memcpy(bytes + at, own->in.bytes, added);
        return at + added;
    }
    bytes[at] ^= input_take(&own->in) ?: 1;
    return size;
}

static void pass_on(session *own, int from, int to) {
    static uint8_t bytes[8192 + 256];
    ssize_t size = socket_receive(from, bytes, 8192, NULL);
    if (size > 0)
        socket_send(to, bytes, spoil(own, bytes, (size_t)size), NULL);
}

static void exchange(session *own) {
    pass_on(own, own->near, own->far);
    engine_lock(own->engine);
    link_read_all(own->peer);
    own->has_opened |= own->peer->stage == LINK_OPEN;
    engine_release(own->engine);
    pass_on(own, own->far, own->near);
}

static void say(session *own, frame_header header, const void *body, bool may_spoil) {
    uint8_t bytes[sizeof header + sizeof(peer_hello) + 256];
    size_t size = sizeof header + header.size;
    memcpy(mempcpy(bytes, &header, sizeof header), body, header.size);
    connection_send(&own->client, bytes, may_spoil ? spoil(own, bytes, size) : size, NULL);
    exchange(own);
}

static void begin(session *own) {
    int first[2], second[2];
    REQUIRE(unix_pair(first) == 0 && unix_pair(second) == 0);
    own->client = (connection){.fd = first[0]};
    own->near = first[1];
    own->far = second[0];
    connection accepted = {.fd = second[1]};
    REQUIRE(!own->engine->encrypts || connection_accept_tls(&accepted, own->engine->tls_key) == 0);
    engine_lock(own->engine);
    REQUIRE(link_create(own->engine, accepted, &own->peer) == 0);
    own->engine->handshakes++;
    link_add_user(own->peer);
    engine_release(own->engine);
}

static void greet(session *own, bool knows_secret) {
    struct {
        frame_header header;
        peer_hello hello;
    } answer = {0};
    peer_hello ours;
    uint8_t transcript[PROOF_SIZE], proof[PROOF_SIZE];
    REQUIRE(hello_make(own->engine, &own->client, NULL, &ours) == 0);
    say(own, (frame_header){FRAME_HELLO, .size = sizeof ours}, &ours, true);
    connection_receive(&own->client, &answer, sizeof answer, NULL);
    hellos_digest(&ours, sizeof ours, &answer.hello, sizeof answer.hello, transcript);
    proof_make(own->engine, transcript, true, proof);
    proof[0] ^= !knows_secret;
    say(own, (frame_header){FRAME_PROOF, .size = sizeof proof}, proof, knows_secret);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    if (!engines[0])
        set_up();
    session own = {.in = {bytes, size}};
    uint8_t mode = input_take(&own.in), key[TLS_KEY_SIZE];
    own.engine = engines[mode % 4 != 0];
    bool speaks_tls = own.engine->encrypts != (mode >> 4 == 1);
    bool has_key = mode >> 4 != 2, knows_secret = mode >> 4 != 3;
    bool belongs = speaks_tls == own.engine->encrypts && (has_key || !speaks_tls) && knows_secret;
    begin(&own);
    if (speaks_tls) {
        memcpy(key, engines[1]->tls_key, sizeof key);
        key[0] ^= !has_key;
        REQUIRE(connection_connect_tls(&own.client, key, 0) == -ETIMEDOUT);
        exchange(&own);
    }
    greet(&own, knows_secret);
    say(&own, (frame_header){FRAME_LOOKUP, .size = 1, .grant = 1}, "w", false);
    bool was_intact = !own.is_altered;
    own.is_altered = false;
    say(&own, (frame_header){FRAME_LARGE_PUT, .size = 8, .grant = 1}, &(uint64_t){WORD}, false);

    carpool_peer_disconnect(own.peer);
    REQUIRE(belongs || (!own.has_opened && !word));
    REQUIRE(!belongs || !was_intact || own.is_altered || word == WORD);
    REQUIRE(!own.engine->encrypts || !word || word == WORD);
    word = 0;
    carpool_peer_close(own.peer);
    connection_close(&own.client);
    fd_close(&own.near);
    fd_close(&own.far);
    return 0;
}
