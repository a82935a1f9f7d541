/* Connecting. Each side proves that it has the secret with an HMAC of both hellos. The side that
 * connects goes first, so a listener gives strangers nothing to guess against. */
#include "base/error.h"
#include "base/file.h"
#include "base/fork.h"
#include "base/text.h"
#include "transfer/link.h"
#include "transfer/transport.h"

#include <poll.h>
#include <sodium.h>
#include <string.h>

#define DEFAULT_TIMEOUT 10.0

_Static_assert(sizeof(((peer_hello *)0)->address) == ADDRESS_CAPACITY, "a hello holds an address");

/* A handshake frame, as the connecting side handles it. */
typedef struct message {
    frame_header header;
    char body[HANDSHAKE_BODY_LIMIT];
} message;

typedef struct connection {
    int fd;
    bool local;
    peer_hello theirs;
} connection;

static int hello_make(const carpool_engine *engine, bool local, peer_hello *hello) {
    *hello = (peer_hello){.magic = PEER_MAGIC,
                          .version = PEER_PROTOCOL_VERSION,
                          .local = local,
                          .incarnation = engine->incarnation};
    text_copy(hello->address, sizeof hello->address, engine->address);
    return random_fill(hello->nonce, sizeof hello->nonce);
}

static bool hello_read(const char *body, size_t size, bool local, peer_hello *hello) {
    if (size < sizeof *hello)
        return false;
    memcpy(hello, body, sizeof *hello);
    hello->address[sizeof hello->address - 1] = '\0';
    text_make_printable(hello->address);
    return memcmp(hello->magic, PEER_MAGIC, sizeof hello->magic) == 0 && hello->version &&
           hello->local == local;
}

static void digest(const void *first, size_t first_size, const void *second, size_t second_size,
                   uint8_t transcript[PROOF_SIZE]) {
    uint8_t both[2 * PROOF_SIZE];
    crypto_hash_sha256(both, first, first_size);
    crypto_hash_sha256(both + PROOF_SIZE, second, second_size);
    crypto_hash_sha256(transcript, both, sizeof both);
}

static void prove(const carpool_engine *engine, const uint8_t transcript[PROOF_SIZE],
                  bool connecting, void *proof) {
    uint8_t text[1 + PROOF_SIZE] = {connecting};
    memcpy(text + 1, transcript, PROOF_SIZE);
    crypto_auth_hmacsha256(proof, text, sizeof text, engine->key);
}

static bool is_proof(const carpool_engine *engine, const uint8_t transcript[PROOF_SIZE],
                     bool connecting, const void *given, size_t size) {
    uint8_t expected[PROOF_SIZE];
    prove(engine, transcript, connecting, expected);
    return size == PROOF_SIZE && crypto_verify_32(expected, given) == 0;
}

static void identify(carpool_peer *peer, const peer_hello *hello) {
    peer->incarnation = hello->incarnation;
    text_copy(peer->address, sizeof peer->address, hello->address);
}

void handshake_accept(carpool_engine *engine, int fd, bool local) {
    carpool_peer *peer = NULL;
    if (!local)
        tcp_disable_delay(fd);
    engine->strangers += link_create(engine, fd, local, &peer) == 0;
}

bool on_hello(carpool_peer *peer, frame *frame) {
    peer_hello theirs, ours;
    if (!hello_read(frame->body, frame->header.size, peer->local, &theirs) ||
        hello_make(peer->engine, peer->local, &ours) < 0)
        return false;
    identify(peer, &theirs);
    digest(frame->body, frame->header.size, &ours, sizeof ours, peer->transcript);
    link_send(peer, (frame_header){.kind = FRAME_HELLO, .size = sizeof ours}, &ours);
    peer->state = LINK_AWAITS_PROOF;
    return true;
}

bool on_proof(carpool_peer *peer, frame *frame) {
    if (!is_proof(peer->engine, peer->transcript, true, frame->body, frame->header.size)) {
        link_send(peer, (frame_header){.kind = FRAME_PROOF, .status = EACCES}, NULL);
        return false;
    }
    uint8_t proof[PROOF_SIZE];
    prove(peer->engine, peer->transcript, false, proof);
    link_send(peer, (frame_header){.kind = FRAME_PROOF, .size = sizeof proof}, proof);
    peer->state = LINK_OPEN;
    peer->engine->strangers--;
    return true;
}

static int move_fully(int fd, bool sending, void *bytes, size_t size, instant deadline) {
    for (size_t done = 0; done < size;) {
        char *at = (char *)bytes + done;
        ssize_t count = sending ? socket_send(fd, at, size - done, NULL)
                                : socket_receive(fd, at, size - done, NULL);
        if (count <= 0 && count != -EAGAIN)
            return fail(ECONNRESET, "it closed the connection; is it a Carpool engine?");
        int status = count < 0 ? wait_for_fd(fd, sending ? POLLOUT : POLLIN, deadline) : 0;
        if (status < 0)
            return status == -ETIMEDOUT ? fail(ETIMEDOUT, "it does not answer") : status;
        done += (size_t)MAX(count, 0);
    }
    return 0;
}

static int not_an_engine(void) {
    return fail(ECONNABORTED, "it is not a Carpool engine");
}

/* Sends a message, and replaces it with the answer, which is of the same kind. */
static int converse(int fd, message *message, instant deadline) {
    frame_header *header = &message->header;
    uint16_t kind = header->kind;
    int status = move_fully(fd, true, message, sizeof *header + header->size, deadline);
    if (status == 0)
        status = move_fully(fd, false, header, sizeof *header, deadline);
    if (status == 0 && (header->kind != kind || header->size > sizeof message->body))
        return not_an_engine();
    return status < 0 ? status : move_fully(fd, false, message->body, header->size, deadline);
}

static int shake_hands(const carpool_engine *engine, connection *connection, instant deadline) {
    peer_hello ours;
    uint8_t transcript[PROOF_SIZE];
    message message = {.header = {.kind = FRAME_HELLO, .size = sizeof ours}};
    int status = hello_make(engine, connection->local, &ours);
    memcpy(message.body, &ours, sizeof ours);
    if (status == 0)
        status = converse(connection->fd, &message, deadline);
    if (status < 0)
        return status;
    if (!hello_read(message.body, message.header.size, connection->local, &connection->theirs))
        return not_an_engine();
    digest(&ours, sizeof ours, message.body, message.header.size, transcript);
    message.header = (frame_header){.kind = FRAME_PROOF, .size = PROOF_SIZE};
    prove(engine, transcript, true, message.body);
    status = converse(connection->fd, &message, deadline);
    if (status == 0 && !is_proof(engine, transcript, false, message.body, message.header.size))
        return fail(EACCES, "it has another secret; set CARPOOL_SECRET_FILE on both sides to "
                            "copies of one file");
    return status;
}

static int dial(const carpool_engine *engine, const char *address, instant deadline,
                connection *connection) {
    connection->local = address[0] == '@';
    int fd = connection->local ? unix_connect(address, SOCK_STREAM, deadline)
                               : tcp_connect(address, deadline);
    connection->fd = MAX(fd, -1);
    if (fd == -ECONNREFUSED)
        return fail(ECONNREFUSED, connection->local
                                      ? "no such engine is on this machine; to be reached from "
                                        "others, an engine must listen on an address"
                                      : "no engine listens there");
    int status = fd < 0 ? fd : shake_hands(engine, connection, deadline);
    if (status < 0)
        fd_close(&connection->fd);
    return status;
}

/* Only a Unix socket carries fds and credentials, so it replaces TCP if the engine is this near. */
static int try_local(const carpool_engine *engine, connection *far, instant deadline) {
    connection near = {.fd = -1};
    char address[ADDRESS_CAPACITY];
    engine_local_address(far->theirs.incarnation, address);
    int status = dial(engine, address, deadline, &near);
    if (status == 0 && near.theirs.incarnation == far->theirs.incarnation) {
        fd_close(&far->fd);
        *far = near;
        return 0;
    }
    fd_close(&near.fd);
    return status == -ECONNREFUSED || status == -EACCES || status == -ECONNABORTED ? 0 : status;
}

static int adopt(carpool_engine *engine, connection *connection, const transport *forced,
                 carpool_peer **adopted) {
    carpool_peer *peer = NULL;
    engine_lock(engine);
    int status = engine_check_open(engine);
    if (status == 0) {
        status = link_create(engine, connection->fd, connection->local, &peer);
        connection->fd = -1;
    }
    if (status == 0) {
        identify(peer, &connection->theirs);
        peer->outgoing = true;
        peer->forced = forced;
        peer->state = LINK_OPEN;
        link_add_user(peer);
        *adopted = peer;
    }
    engine_unlock(engine);
    return status;
}

int carpool_peer_connect(carpool_engine *engine, const char *address,
                         const carpool_peer_options *given, carpool_peer **peer) {
    carpool_peer_options options;
    const transport *forced = engine->forced;
    int status = options_read(&options, sizeof options, given);
    if (status == 0)
        status = engine_check_process(engine);
    if (status == 0)
        status = name_check("the address", address, ADDRESS_CAPACITY);
    if (status == 0 && options.transport)
        status = transport_find(options.transport, &forced);
    if (status < 0)
        return status;
    instant deadline = deadline_after(options.timeout != 0 ? options.timeout : DEFAULT_TIMEOUT);
    connection connection = {.fd = -1};
    status = dial(engine, address, deadline, &connection);
    if (status == 0 && !connection.local && forced != &tcp_transport)
        status = try_local(engine, &connection, deadline);
    if (status == 0 && !connection.local && forced && forced != &tcp_transport)
        status = fail(ENOTSUP,
                      "the transport \"%s\" cannot reach another machine or network "
                      "namespace",
                      forced->name);
    if (status == 0)
        status = adopt(engine, &connection, forced, peer);
    fd_close(&connection.fd);
    return status < 0 ? fail_while(status, "cannot connect to %s", address) : 0;
}
