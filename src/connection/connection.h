/* A stream to another process, plain or under TLS. Every byte that engines exchange, or a PE and
 * its hub, passes through these. But for those with a deadline they never block; see base/socket.h
 * for their results. Under TLS, a call can also give:
 *
 *   -EPROTONOSUPPORT   the other side does not speak it
 *   -EACCES            the handshake has failed, most likely for another key
 *   -EBADMSG           bytes were changed, replayed or left out. None of them has been delivered.
 *
 * What a send has not taken may be encrypted already, so the next send must begin with it. */
#pragma once

#include "base/socket.h"
#include "connection/tls_plugin.h"

typedef struct connection {
    int fd;
    bool local;    /* a Unix socket, which can carry fds */
    bool is_keyed; /* the handshake of `tls` is over */
    tls *tls;      /* or NULL */
} connection;

/* Loads OpenSSL, or says why it cannot. The next two need that. */
int connections_prepare_tls(void);

/* The first leaves the handshake to connection_shake(). The second waits for it, and words its
 * failure. Both sides must have the same key. */
int connection_accept_tls(connection *own, const uint8_t key[TLS_KEY_SIZE]);
int connection_connect_tls(connection *own, const uint8_t key[TLS_KEY_SIZE], instant deadline);

/* Gives 0 once the connection is ready for bytes. Sending and receiving call it too. */
int connection_shake(connection *own);

ssize_t connection_move(connection *own, bool sending, struct iovec *parts, size_t count);
int connection_move_fully(connection *own, bool sending, void *bytes, size_t size,
                          instant deadline);

static inline ssize_t connection_send(connection *to, const void *bytes, size_t size,
                                      const fd_list *fds) {
    return to->tls ? connection_move(to, true, &(struct iovec){(void *)bytes, size}, 1)
                   : socket_send(to->fd, bytes, size, fds);
}

/* TLS reads ahead, so bytes can be waiting that no poll of the fd shows. None is after a call that
 * gives less than it had room for, and a call with room for TLS_MOST_AHEAD always does. */
static inline ssize_t connection_receive(connection *from, void *bytes, size_t size, fd_list *fds) {
    return from->tls ? connection_move(from, false, &(struct iovec){bytes, size}, 1)
                     : socket_receive(from->fd, bytes, size, fds);
}

bool connection_has_read_ahead(const connection *own);

/* Unlike closing, this has an effect even if a child has a copy of the fd. */
static inline void connection_shut(connection *own, int how) {
    shutdown(own->fd, how);
}

/* Gives it to the caller, and leaves it closed here. */
static inline connection connection_take(connection *own) {
    connection taken = *own;
    own->fd = -1;
    own->tls = NULL;
    return taken;
}

void connection_close(connection *own);

/* The reason for a connection to end, given what one of those gave. */
const char *connection_failure(ssize_t result);
