/* TCP listeners and connections. */
#include "base/address.h"
#include "base/error.h"
#include "base/fork.h"
#include "base/socket.h"
#include "base/text.h"
#include "base/util.h"

#include <limits.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int resolve(const endpoint *where, int flags, struct addrinfo **found) {
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = flags | AI_NUMERICSERV};
    int result = getaddrinfo(*where->host ? where->host : NULL, where->port, &hints, found);
    if (result == EAI_MEMORY)
        return fail_no_memory();
    if (result)
        return fail(EHOSTUNREACH, "cannot resolve \"%s\": %s", where->host, gai_strerror(result));
    return 0;
}

static void name_address(const char *host, const char *port, char address[ADDRESS_CAPACITY]) {
    text_format(address, ADDRESS_CAPACITY, strchr(host, ':') ? "[%s]:%s" : "%s:%s", host, port);
}

static int listen_on(const struct addrinfo *choice, const char *address) {
    int fd = socket_open(choice->ai_family, SOCK_STREAM), on = 1;
    if (fd >= 0 && (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) ||
                    bind(fd, choice->ai_addr, choice->ai_addrlen) || listen(fd, SOMAXCONN))) {
        fd_close(&fd);
        return fail_errno("cannot listen on %s", address);
    }
    return fd;
}

int tcp_listen_at(const endpoint *where) {
    struct addrinfo *found = NULL;
    int result = resolve(where, AI_PASSIVE, &found);
    if (result < 0)
        return result;
    char address[ADDRESS_CAPACITY];
    name_address(where->host, where->port, address);
    for (const struct addrinfo *choice = found; choice; choice = choice->ai_next) {
        result = listen_on(choice, address);
        if (result >= 0 || result == -EADDRINUSE)
            break;
    }
    freeaddrinfo(found);
    return result;
}

int tcp_listen(const char *address) {
    endpoint where;
    int status = endpoint_parse(address, true, &where);
    return status < 0 ? status : tcp_listen_at(&where);
}

static int connect_to(const struct addrinfo *choice, const char *address, instant deadline) {
    int fd = socket_open(choice->ai_family, SOCK_STREAM);
    if (fd < 0)
        return fd;
    int code = connect(fd, choice->ai_addr, choice->ai_addrlen) ? errno : 0;
    if (code == EINPROGRESS) {
        socklen_t size = sizeof code;
        code = -wait_for_fd(fd, POLLOUT, deadline);
        if (code == 0)
            getsockopt(fd, SOL_SOCKET, SO_ERROR, &code, &size);
    }
    if (code) {
        fd_close(&fd);
        errno = code;
        return fail_errno("%s", address);
    }
    return fd;
}

int tcp_connect(const char *address, instant deadline) {
    struct addrinfo *found = NULL;
    endpoint where;
    int result = endpoint_parse(address, true, &where);
    if (result == 0)
        result = resolve(&where, 0, &found);
    if (result < 0)
        return result;
    for (const struct addrinfo *choice = found; choice; choice = choice->ai_next) {
        result = connect_to(choice, address, deadline);
        if (result >= 0 || result == -EINTR)
            break;
    }
    freeaddrinfo(found);
    return result;
}

int tcp_public_address(int listener, const char *advertise, char address[ADDRESS_CAPACITY]) {
    struct sockaddr_storage bound;
    socklen_t size = sizeof bound;
    endpoint own, given = {0};
    if (getsockname(listener, (struct sockaddr *)&bound, &size) ||
        getnameinfo((struct sockaddr *)&bound, size, own.host, sizeof own.host, own.port,
                    sizeof own.port, NI_NUMERICHOST | NI_NUMERICSERV))
        return fail_errno("cannot find the listening address");
    int status = advertise ? endpoint_parse(advertise, false, &given) : 0;
    if (status < 0)
        return status;
    if (strcmp(own.host, "0.0.0.0") == 0 || strcmp(own.host, "::") == 0)
        gethostname(own.host, sizeof own.host - 1);
    const char *host = *given.host ? given.host : own.host;
    const char *port = strtol(given.port, NULL, 10) ? given.port : own.port;
    name_address(host, port, address);
    return 0;
}

static void set_option(int fd, int level, int name, instant value) {
    int number = (int)MIN(value, INT_MAX);
    setsockopt(fd, level, name, &number, sizeof number);
}

void tcp_tune(int fd, instant timeout) {
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    if (timeout == NEVER)
        return;
    instant interval = MIN(MAX(timeout / 4 / SECOND, 1), 3600);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, interval);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, interval);
    set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, timeout / MILLISECOND);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
}

int tcp_connect_again(int fd, instant deadline) {
    struct sockaddr_storage far = {0};
    struct addrinfo choice = {.ai_addr = (struct sockaddr *)&far, .ai_addrlen = sizeof far};
    if (getpeername(fd, choice.ai_addr, &choice.ai_addrlen))
        return fail(ECONNRESET, "it closed the connection");
    choice.ai_family = far.ss_family;
    return connect_to(&choice, "a further connection", deadline);
}

static bool host_of(int fd, char host[NI_MAXHOST], bool far) {
    struct sockaddr_storage address = {0};
    socklen_t size = sizeof address;
    struct sockaddr *plain = (struct sockaddr *)&address;
    return (far ? getpeername(fd, plain, &size) : getsockname(fd, plain, &size)) == 0 &&
           plain->sa_family != AF_UNIX &&
           getnameinfo(plain, size, host, NI_MAXHOST, NULL, 0, NI_NUMERICHOST) == 0;
}

static bool name_host(int fd, bool far, char *host, size_t capacity) {
    char name[NI_MAXHOST];
    if (!host_of(fd, name, far))
        return false;
    const char *plain = strncmp(name, "::ffff:", 7) == 0 && strchr(name, '.') ? name + 7 : name;
    return text_format(host, capacity, strchr(plain, ':') ? "[%s]" : "%s", plain);
}

bool tcp_own_host(int fd, char *host, size_t capacity) {
    return name_host(fd, false, host, capacity);
}

bool tcp_far_host(int fd, char *host, size_t capacity) {
    return name_host(fd, true, host, capacity);
}

/* The route to one of our own addresses starts there, or on the loopback. Nothing is sent. */
bool tcp_is_to_self(int fd) {
    struct sockaddr_storage far = {0};
    socklen_t size = sizeof far;
    char source[NI_MAXHOST], target[NI_MAXHOST];
    int probe = getpeername(fd, (struct sockaddr *)&far, &size)
                    ? -1
                    : socket_open(far.ss_family, SOCK_DGRAM);
    bool known = probe >= 0 && connect(probe, (struct sockaddr *)&far, size) == 0 &&
                 host_of(probe, source, false) && host_of(probe, target, true);
    fd_close(&probe);
    return !known || strcmp(source, target) == 0 || text_ends_with(source, "127.0.0.1");
}
