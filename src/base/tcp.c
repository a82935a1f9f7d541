/* TCP addresses, listeners and connections. */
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

typedef struct endpoint {
    char host[256];
    char port[8]; /* empty if the address has none */
} endpoint;

static int endpoint_parse(const char *address, bool needs_port, endpoint *parsed) {
    bool bracketed = address[0] == '[';
    const char *host = address + bracketed;
    size_t length = strcspn(host, bracketed ? "]" : ":");
    bool valid = length < sizeof parsed->host && (!bracketed || host[length] == ']');
    const char *port = valid ? host + length + bracketed : "";
    if (*port == ':') {
        size_t digits = strspn(++port, "0123456789");
        valid = digits && digits <= 5 && !port[digits] && strtol(port, NULL, 10) <= 65535;
    } else if (*port || needs_port) {
        valid = false;
    }
    if (!valid)
        return fail(EINVAL, "\"%s\" is not an address like 10.0.0.1:7000 or [::1]:7000", address);
    text_copy(parsed->host, length + 1, host);
    text_copy(parsed->port, sizeof parsed->port, port);
    return 0;
}

static int resolve(const char *address, int flags, struct addrinfo **found) {
    endpoint parsed;
    int status = endpoint_parse(address, true, &parsed);
    if (status < 0)
        return status;
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = flags | AI_NUMERICSERV};
    int result = getaddrinfo(*parsed.host ? parsed.host : NULL, parsed.port, &hints, found);
    if (result)
        return fail(EHOSTUNREACH, "cannot resolve \"%s\": %s", parsed.host, gai_strerror(result));
    return 0;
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

int tcp_listen(const char *address) {
    struct addrinfo *found = NULL;
    int result = resolve(address, AI_PASSIVE, &found);
    if (result < 0)
        return result;
    for (const struct addrinfo *choice = found; choice; choice = choice->ai_next) {
        result = listen_on(choice, address);
        if (result >= 0 || result == -EADDRINUSE)
            break;
    }
    freeaddrinfo(found);
    return result;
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
    int result = resolve(address, 0, &found);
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
    if (strchr(host, ':'))
        text_format(address, ADDRESS_CAPACITY, "[%s]:%s", host, port);
    else
        text_format(address, ADDRESS_CAPACITY, "%s:%s", host, port);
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

bool tcp_own_host(int fd, char *host, size_t capacity) {
    char own[NI_MAXHOST];
    if (!host_of(fd, own, false))
        return false;
    const char *plain = strncmp(own, "::ffff:", 7) == 0 && strchr(own, '.') ? own + 7 : own;
    return text_format(host, capacity, strchr(plain, ':') ? "[%s]" : "%s", plain);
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
