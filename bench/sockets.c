/* Bare sockets for scripts/bench, beside those of src/bench/blocks.h: OpenSSL's own stream, and
 * round trips of 8 bytes. The sockets block. The caller verifies the bytes. */
#include <errno.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

#define BUFFER_SIZE (128 << 10)
#define MOST_STREAMS 8

static SSL_SESSION *make_session(SSL *ssl) {
    SSL_SESSION *session = SSL_SESSION_new();
    SSL_SESSION_set1_master_key(session, (const unsigned char[32]){1}, 32);
    SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, (const unsigned char[]){0x13, 0x01}));
    SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION);
    return session;
}

static int use_key(SSL *ssl, const EVP_MD *digest, const unsigned char **name, size_t *size,
                   SSL_SESSION **session) {
    (void)digest;
    *name = (const unsigned char *)"bare";
    *size = 4;
    *session = make_session(ssl);
    return 1;
}

static int find_key(SSL *ssl, const unsigned char *name, size_t size, SSL_SESSION **session) {
    (void)name, (void)size;
    *session = make_session(ssl);
    return 1;
}

/* With Carpool's cipher. The buffer makes it faster than a system call for each record. */
SSL *tls_open(int fd, bool connects) {
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256");
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_psk_use_session_callback(context, use_key);
    SSL_CTX_set_psk_find_session_callback(context, find_key);
    SSL *ssl = SSL_new(context);
    SSL_CTX_free(context);
    BIO *buffer = BIO_push(BIO_new(BIO_f_buffer()), BIO_new_socket(fd, BIO_NOCLOSE));
    BIO_set_buffer_size(buffer, BUFFER_SIZE);
    SSL_set_bio(ssl, buffer, buffer);
    return (connects ? SSL_connect(ssl) : SSL_accept(ssl)) == 1 ? ssl : NULL;
}

typedef struct share {
    SSL *ssl;
    char *const *blocks;
    size_t count, size;
    bool sending;
} share;

static void *move_share(void *context) {
    const share *own = context;
    for (size_t i = 0, moved = 0; i < own->count; i++)
        for (size_t at = 0; at < own->size; at += moved)
            if (own->sending ? !SSL_write_ex(own->ssl, own->blocks[i] + at, own->size - at, &moved)
                             : !SSL_read_ex(own->ssl, own->blocks[i] + at, own->size - at, &moved))
                return NULL;
    BIO_flush(SSL_get_wbio(own->ssl));
    return NULL;
}

/* As bare_stream(). */
void tls_stream(char *const *blocks, size_t count, size_t size, bool sending, SSL *const *streams,
                int stream_count) {
    pthread_t threads[MOST_STREAMS];
    share shares[MOST_STREAMS];
    for (size_t i = 0, all = (size_t)stream_count; i < all; i++) {
        size_t first = count * i / all, end = count * (i + 1) / all;
        shares[i] = (share){streams[i], blocks + first, end - first, size, sending};
        pthread_create(&threads[i], NULL, move_share, &shares[i]);
    }
    for (int i = 0; i < stream_count; i++)
        pthread_join(threads[i], NULL);
}

/* One end asks for a word by its index, and stores it at `words`; the other answers from there. */
void trade_words(int fd, uint64_t *words, uint64_t index, bool asks, bool spins, int repeats) {
    for (int i = 0; i < repeats; i++) {
        if (asks)
            send(fd, &index, sizeof index, MSG_NOSIGNAL);
        while (recv(fd, asks ? words : &index, sizeof index, spins ? MSG_DONTWAIT : 0) < 0 &&
               errno == EAGAIN)
            continue;
        if (!asks)
            send(fd, words + index, sizeof index, MSG_NOSIGNAL);
    }
}
