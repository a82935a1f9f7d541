/* TLS 1.3 by OpenSSL, with an external pre-shared key and an ephemeral key exchange. There are no
 * certificates, tickets or early data.
 *
 * OpenSSL reads and writes two buffers here, and never the socket. So one system call moves several
 * records, none raises SIGPIPE, and no write of OpenSSL's has to be repeated. */
#include "connection/tls_plugin.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>

#define RECORD ((size_t)SSL3_RT_MAX_PLAIN_LENGTH)
#define RECORD_ROOM (RECORD + 1024) /* with its tag, and a key update or an alert */
#define INPUT_SIZE (TLS_MOST_AHEAD - 2 * RECORD)
#define OUTPUT_SIZE (8 * RECORD_ROOM)
#define RECORDS_PER_KEY (1U << 16) /* RFC 8446 allows AES-GCM 360 times as many */

struct tls {
    pthread_mutex_t lock;
    SSL *ssl;
    int fd;
    uint8_t key[TLS_KEY_SIZE];
    int failure;    /* which every later call gives */
    int first_byte; /* that came, or -1 */
    unsigned records;

    bool may_read;     /* from the socket, in this call */
    ssize_t last_read; /* what that gave; positive if OpenSSL has not run out of input */
    size_t unreported; /* plain bytes that are in the output, and that no send has counted */
    size_t input_start, input_end, output_start, output_end;
    char input[INPUT_SIZE], output[OUTPUT_SIZE];
};

static const unsigned char identity[] = {'1'};
static SSL_CTX *context;
static BIO_METHOD *buffers;

static int write_output(BIO *bio, const char *bytes, size_t size, size_t *written) {
    tls *own = BIO_get_data(bio);
    if (size > OUTPUT_SIZE - own->output_end)
        return 0;
    memcpy(own->output + own->output_end, bytes, size);
    own->output_end += *written = size;
    return 1;
}

static int read_input(BIO *bio, char *bytes, size_t size, size_t *taken) {
    tls *own = BIO_get_data(bio);
    BIO_clear_retry_flags(bio);
    if (own->input_start == own->input_end) {
        ssize_t count = own->may_read ? recv(own->fd, own->input, INPUT_SIZE, MSG_DONTWAIT) : -1;
        own->last_read = count >= 0 ? count : own->may_read ? -errno : -EAGAIN;
        if (count <= 0) {
            BIO_set_retry_read(bio);
            return 0;
        }
        own->first_byte = own->first_byte < 0 ? (uint8_t)*own->input : own->first_byte;
        own->input_start = 0;
        own->input_end = (size_t)count;
    }
    *taken = MIN(size, own->input_end - own->input_start);
    memcpy(bytes, own->input + own->input_start, *taken);
    own->input_start += *taken;
    return 1;
}

static long control(BIO *bio, int command, long number, void *pointer) {
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static int flush(tls *own) {
    while (own->output_start < own->output_end) {
        ssize_t sent = send(own->fd, own->output + own->output_start,
                            own->output_end - own->output_start, MSG_NOSIGNAL | MSG_DONTWAIT);
        if (sent < 0)
            return -errno;
        own->output_start += (size_t)sent;
    }
    own->output_start = own->output_end = 0;
    return 0;
}

static SSL_SESSION *make_session(SSL *ssl) {
    static const unsigned char aes_128_gcm_sha256[] = {0x13, 0x01};
    const tls *own = SSL_get_app_data(ssl);
    SSL_SESSION *session = SSL_SESSION_new();
    if (session && SSL_SESSION_set1_master_key(session, own->key, sizeof own->key) &&
        SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, aes_128_gcm_sha256)) &&
        SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION))
        return session;
    SSL_SESSION_free(session);
    return NULL;
}

static int offer_key(SSL *ssl, const EVP_MD *digest, const unsigned char **name, size_t *size,
                     SSL_SESSION **session) {
    (void)digest;
    *name = identity;
    *size = sizeof identity;
    return (*session = make_session(ssl)) != NULL;
}

static int find_key(SSL *ssl, const unsigned char *name, size_t size, SSL_SESSION **session) {
    bool is_ours = size == sizeof identity && memcmp(name, identity, size) == 0;
    return (*session = is_ours ? make_session(ssl) : NULL) != NULL;
}

/* Threads and OpenSHMEM's finalization go on after the exit handlers. So OpenSSL is asked to have
 * none; and if the program has started it already, its handler does not free this library context.
 * No configuration file applies to that either. With no trusted root, no certificate can stand in
 * for the key. */
static const char *start(void) {
    OSSL_LIB_CTX *library =
        OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, NULL) ? OSSL_LIB_CTX_new() : NULL;
    context = library ? SSL_CTX_new_ex(library, NULL, TLS_method()) : NULL;
    buffers = context ? BIO_meth_new(BIO_TYPE_SOURCE_SINK, "buffers") : NULL;
    if (!buffers || !SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) ||
        !SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256")) {
        const char *reason = ERR_reason_error_string(ERR_peek_last_error());
        ERR_clear_error();
        return reason ?: "it does not start";
    }
    BIO_meth_set_write_ex(buffers, write_output);
    BIO_meth_set_read_ex(buffers, read_input);
    BIO_meth_set_ctrl(buffers, control);
    SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_psk_use_session_callback(context, offer_key);
    SSL_CTX_set_psk_find_session_callback(context, find_key);
    return NULL;
}

static void close_session(tls *own) {
    SSL_free(own->ssl);
    OPENSSL_cleanse(own->key, sizeof own->key);
    pthread_mutex_destroy(&own->lock);
    free(own);
}

static tls *open_session(int fd, bool connects, const uint8_t key[TLS_KEY_SIZE]) {
    tls *own = malloc(sizeof *own);
    if (!own)
        return NULL;
    memset(own, 0, offsetof(tls, input)); /* the buffers take memory only as they are used */
    pthread_mutex_init(&own->lock, NULL);
    own->fd = fd;
    own->first_byte = -1;
    memcpy(own->key, key, sizeof own->key);
    own->ssl = SSL_new(context);
    BIO *bio = own->ssl && SSL_set_app_data(own->ssl, own) ? BIO_new(buffers) : NULL;
    if (!bio) {
        ERR_clear_error();
        close_session(own);
        return NULL;
    }
    BIO_set_data(bio, own);
    BIO_set_init(bio, 1);
    SSL_set_bio(own->ssl, bio, bio);
    SSL_set_verify(own->ssl, connects ? SSL_VERIFY_PEER : SSL_VERIFY_NONE, NULL);
    (connects ? SSL_set_connect_state : SSL_set_accept_state)(own->ssl);
    return own;
}

/* It sends OpenSSL's alert, to a side that can read it. The thread's errors may be the program's.
 */
static int break_off(tls *own, int failure) {
    ERR_clear_error();
    if (failure != -EPROTONOSUPPORT)
        flush(own);
    return own->failure = failure;
}

/* An empty socket takes any flight of the handshake whole. */
static int try_to_shake(tls *own) {
    own->may_read = true;
    own->last_read = 1;
    if (SSL_do_handshake(own->ssl) == 1)
        return SSL_session_reused(own->ssl) ? flush(own) ? -ECONNRESET : 0
                                            : break_off(own, -EACCES);
    if (own->last_read == -EAGAIN)
        return flush(own) ? -ECONNRESET : -EAGAIN;
    bool is_foreign = own->first_byte < 0 ? !SSL_is_server(own->ssl)
                                          : own->first_byte != SSL3_RT_HANDSHAKE &&
                                                own->first_byte != SSL3_RT_ALERT;
    return break_off(own, is_foreign           ? -EPROTONOSUPPORT
                          : own->last_read > 0 ? -EACCES
                                               : -ECONNRESET);
}

static int shake(tls *own) {
    pthread_mutex_lock(&own->lock);
    int status = own->failure ?: try_to_shake(own);
    pthread_mutex_unlock(&own->lock);
    return status;
}

/* What is left of a list of parts. */
typedef struct cursor {
    const struct iovec *part, *end;
    size_t offset;
} cursor;

/* Gives the bytes that it has passed, of at most `size`. */
static size_t advance(cursor *at, size_t size) {
    size_t passed = 0;
    for (; at->part < at->end && at->part->iov_len - at->offset <= size - passed; at->part++) {
        passed += at->part->iov_len - at->offset;
        at->offset = 0;
    }
    if (at->part == at->end)
        return passed;
    at->offset += size - passed;
    return size;
}

static struct iovec piece_at(const cursor *at, size_t most) {
    return (struct iovec){(char *)at->part->iov_base + at->offset,
                          MIN(at->part->iov_len - at->offset, most)};
}

/* Short parts share a record. */
static bool encrypt_record(tls *own, cursor *at) {
    char gathered[RECORD];
    struct iovec record = piece_at(at, RECORD);
    advance(at, record.iov_len);
    while (at->part < at->end && record.iov_len + piece_at(at, RECORD).iov_len <= RECORD) {
        struct iovec next = piece_at(at, RECORD);
        if (record.iov_base != gathered)
            record.iov_base = memcpy(gathered, record.iov_base, record.iov_len);
        memcpy(gathered + record.iov_len, next.iov_base, next.iov_len);
        record.iov_len += advance(at, next.iov_len);
    }
    own->unreported += record.iov_len;
    if (++own->records % RECORDS_PER_KEY == 0 &&
        !SSL_key_update(own->ssl, SSL_KEY_UPDATE_NOT_REQUESTED))
        return false;
    return SSL_write_ex(own->ssl, record.iov_base, record.iov_len, &(size_t){0});
}

/* Bytes count as sent only once the socket has taken their records. */
static ssize_t try_to_send(tls *own, cursor at) {
    for (size_t sent = 0;;) {
        int status = flush(own);
        if (status < 0)
            return sent ? (ssize_t)sent : status;
        size_t passed = advance(&at, own->unreported);
        own->unreported -= passed;
        sent += passed;
        if (at.part == at.end)
            return (ssize_t)sent;
        for (cursor next = at;
             next.part < next.end && OUTPUT_SIZE - own->output_end >= RECORD_ROOM;)
            if (!encrypt_record(own, &next))
                return break_off(own, -EIO);
    }
}

/* Once it has something to give, it leaves the socket alone. */
static ssize_t try_to_receive(tls *own, cursor at) {
    size_t received = 0, count = 0;
    for (advance(&at, 0); at.part < at.end; received += advance(&at, count)) {
        struct iovec room = piece_at(&at, SIZE_MAX);
        own->may_read = !received;
        own->last_read = 1;
        if (SSL_read_ex(own->ssl, room.iov_base, room.iov_len, &count))
            continue;
        if (own->last_read > 0)
            return break_off(own, -EBADMSG);
        return received ? (ssize_t)received : own->last_read;
    }
    return (ssize_t)received;
}

static ssize_t move(tls *own, ssize_t (*attempt)(tls *, cursor), cursor at) {
    pthread_mutex_lock(&own->lock);
    ssize_t moved = own->failure ?: attempt(own, at);
    pthread_mutex_unlock(&own->lock);
    return moved;
}

static ssize_t send_parts(tls *own, const struct iovec *parts, size_t count) {
    return move(own, try_to_send, (cursor){parts, parts + count, 0});
}

static ssize_t receive_parts(tls *own, const struct iovec *parts, size_t count) {
    return move(own, try_to_receive, (cursor){parts, parts + count, 0});
}

static bool has_read_ahead(tls *own) {
    pthread_mutex_lock(&own->lock);
    bool has = own->input_start < own->input_end || SSL_pending(own->ssl);
    pthread_mutex_unlock(&own->lock);
    return has;
}

__attribute__((visibility("default"))) const tls_plugin carpool_tls_plugin = {
    start, open_session, shake, send_parts, receive_parts, has_read_ahead, close_session};
