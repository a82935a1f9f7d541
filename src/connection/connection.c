#include "connection/connection.h"

#include "base/error.h"
#include "base/file.h"
#include "base/fork.h"
#include "base/text.h"

#include <dlfcn.h>
#include <limits.h>
#include <poll.h>

static const tls_plugin *plugin;
static char problem[ERROR_CAPACITY / 2];

/* Whatever takes OpenSSL's shared locks holds the fork lock, so that a child finds them free. */
static void load(void) {
    char path[PATH_MAX];
    if (path_beside_code(TLS_PLUGIN_LIBRARY, path) < 0) {
        text_copy(problem, sizeof problem, carpool_error());
        return;
    }
    void *library = dlopen(path, RTLD_NOW | RTLD_NODELETE);
    const tls_plugin *found = library ? dlsym(library, TLS_PLUGIN_SYMBOL) : NULL;
    fork_lock();
    const char *failure = found ? found->start() : dlerror();
    fork_unlock();
    plugin = failure ? NULL : found;
    text_copy(problem, sizeof problem, failure ?: "");
}

int connections_prepare_tls(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return plugin ? 0
                  : fail(ENOTSUP,
                         "encryption needs OpenSSL 3, and Carpool built with it (libssl-dev): %s",
                         problem);
}

static int open_tls(connection *own, bool connects, const uint8_t key[TLS_KEY_SIZE]) {
    fork_lock();
    own->tls = plugin->open(own->fd, connects, key);
    fork_unlock();
    return own->tls ? 0 : fail_no_memory();
}

int connection_accept_tls(connection *own, const uint8_t key[TLS_KEY_SIZE]) {
    return open_tls(own, false, key);
}

int connection_shake(connection *own) {
    if (!own->tls || own->is_keyed)
        return 0;
    fork_lock();
    int status = plugin->shake(own->tls);
    fork_unlock();
    own->is_keyed = status == 0;
    return status;
}

int connection_connect_tls(connection *own, const uint8_t key[TLS_KEY_SIZE], instant deadline) {
    int status = open_tls(own, true, key);
    if (status < 0)
        return status;
    while ((status = connection_shake(own)) == -EAGAIN)
        if ((status = wait_for_fd(own->fd, POLLIN, deadline)) < 0)
            return status == -ETIMEDOUT ? fail(ETIMEDOUT, "it does not answer") : status;
    if (status == -EPROTONOSUPPORT)
        return fail(ECONNABORTED, "it does not encrypt, and this side must; set CARPOOL_ENCRYPT=1 "
                                  "there, with a release of Carpool that has it");
    if (status == -EACCES)
        return fail(EACCES, "it has another secret, or the handshake was changed on its way; set "
                            "CARPOOL_SECRET_FILE on both sides to copies of one file");
    return status < 0 ? fail(ECONNRESET, "%s", connection_failure(status)) : 0;
}

ssize_t connection_move(connection *own, bool sending, struct iovec *parts, size_t count) {
    if (!own->tls)
        return socket_move(own->fd, sending, parts, count);
    return connection_shake(own)
               ?: (sending ? plugin->send : plugin->receive)(own->tls, parts, count);
}

int connection_move_fully(connection *own, bool sending, void *bytes, size_t size,
                          instant deadline) {
    if (!own->tls)
        return socket_move_fully(own->fd, sending, bytes, size, deadline);
    for (struct iovec rest = {bytes, size}; rest.iov_len;) {
        ssize_t count = connection_move(own, sending, &rest, 1);
        if (count == -EAGAIN)
            count = wait_for_fd(own->fd, sending ? POLLOUT : POLLIN, deadline);
        else if (count <= 0)
            count = count == -EBADMSG ? -EBADMSG : -ECONNRESET;
        if (count < 0)
            return (int)count;
        rest = (struct iovec){(char *)rest.iov_base + count, rest.iov_len - (size_t)count};
    }
    return 0;
}

bool connection_has_read_ahead(const connection *own) {
    return own->tls && plugin->has_read_ahead(own->tls);
}

void connection_close(connection *own) {
    connection old = connection_take(own);
    fork_lock();
    if (old.tls)
        plugin->close(old.tls);
    fork_unlock();
    fd_close(&old.fd);
}

const char *connection_failure(ssize_t result) {
    switch (-result) {
    case 0:
    case ECONNRESET:
    case EPIPE:
        return "it has closed the connection or died";
    case EFAULT:
        return "registered memory has been freed or protected";
    case ETIMEDOUT:
        return "it has stopped answering";
    case EPROTONOSUPPORT:
        return "it does not encrypt";
    case EACCES:
        return "it has another secret, or its handshake was changed on its way";
    case EBADMSG:
        return "encrypted bytes were changed, replayed or lost on their way";
    default:
        return "the network failed";
    }
}
