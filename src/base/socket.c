/* Sending and receiving, and Unix sockets. */
#include "base/socket.h"

#include "base/error.h"
#include "base/fork.h"

#include <poll.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434 /* Linux 5.3 */
#endif
#ifndef SO_PEERPIDFD
#define SO_PEERPIDFD 77 /* Linux 6.5 */
#endif

typedef union control_space {
    struct cmsghdr aligned;
    char bytes[CMSG_SPACE(MAX_FDS * sizeof(int))];
} control_space;

void fd_list_add(fd_list *list, int fd) {
    if (fd < 0)
        return;
    if (list->count < MAX_FDS)
        list->fds[list->count++] = fd;
    else
        fd_close(&fd);
}

int fd_list_take(fd_list *list) {
    if (list->count == 0)
        return -1;
    int first = list->fds[0];
    memmove(list->fds, list->fds + 1, (size_t)--list->count * sizeof(int));
    return first;
}

void fd_list_close(fd_list *list) {
    while (list->count)
        fd_close(&list->fds[--list->count]);
    list->truncated = false;
}

ssize_t socket_send(int fd, const void *bytes, size_t size, const fd_list *fds) {
    if (!fds || !fds->count) {
        ssize_t sent = send(fd, bytes, size, MSG_NOSIGNAL | MSG_DONTWAIT);
        return sent < 0 ? -errno : sent;
    }
    size_t length = (size_t)fds->count * sizeof(int);
    struct iovec part = {(void *)bytes, size};
    control_space control = {.bytes = {0}};
    struct msghdr message = {.msg_iov = &part,
                             .msg_iovlen = 1,
                             .msg_control = control.bytes,
                             .msg_controllen = CMSG_SPACE(length)};
    control.aligned.cmsg_level = SOL_SOCKET;
    control.aligned.cmsg_type = SCM_RIGHTS;
    control.aligned.cmsg_len = CMSG_LEN(length);
    memcpy(control.bytes + CMSG_LEN(0), fds->fds, length);
    ssize_t sent = sendmsg(fd, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
    return sent < 0 ? -errno : sent;
}

ssize_t socket_receive(int fd, void *bytes, size_t size, fd_list *fds) {
    struct iovec part = {bytes, size};
    control_space control;
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    if (!fds) {
        ssize_t received = recv(fd, bytes, size, MSG_DONTWAIT);
        return received < 0 ? -errno : received;
    }
    message.msg_control = control.bytes;
    message.msg_controllen = sizeof control;
    fork_lock();
    ssize_t received = recvmsg(fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (received < 0)
        received = -errno;
    struct cmsghdr *header = received < 0 ? NULL : CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
        for (size_t at = CMSG_LEN(0); at < header->cmsg_len; at += sizeof(int)) {
            int passed;
            memcpy(&passed, control.bytes + at, sizeof passed);
            fd_list_add(fds, fd_keep_from_children(passed));
        }
    }
    fork_unlock();
    fds->truncated |= received >= 0 && (message.msg_flags & MSG_CTRUNC);
    return received;
}

ssize_t socket_move(int fd, bool sending, struct iovec *parts, size_t count) {
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    ssize_t moved = sending ? sendmsg(fd, &message, MSG_NOSIGNAL | MSG_DONTWAIT)
                            : recvmsg(fd, &message, MSG_DONTWAIT);
    return moved < 0 ? -errno : moved;
}

int socket_move_fully(int fd, bool sending, void *bytes, size_t size, instant deadline) {
    for (size_t done = 0; done < size;) {
        char *at = (char *)bytes + done;
        ssize_t count = sending ? socket_send(fd, at, size - done, NULL)
                                : socket_receive(fd, at, size - done, NULL);
        if (count <= 0 && count != -EAGAIN)
            return -ECONNRESET;
        int status = count < 0 ? wait_for_fd(fd, sending ? POLLOUT : POLLIN, deadline) : 0;
        if (status < 0)
            return status;
        done += count > 0 ? (size_t)count : 0;
    }
    return 0;
}

int unix_pair(int ends[2]) {
    fork_lock();
    int status = socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends)
                     ? fail_errno("cannot make a socket")
                     : 0;
    for (int i = 0; i < 2 && status == 0; i++)
        fd_keep_from_children(ends[i]);
    fork_unlock();
    return status;
}

int socket_accept(int listener) {
    fork_lock();
    int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    fd = fd < 0 ? -errno : fd_keep_from_children(fd);
    fork_unlock();
    return fd;
}

int socket_open(int family, int type) {
    fork_lock();
    int fd = socket(family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    fd = fd < 0 ? fail_errno("cannot make a socket") : fd_keep_from_children(fd);
    fork_unlock();
    return fd;
}

static int unix_open(const char *path, int type, struct sockaddr_un *address, socklen_t *length) {
    size_t size = strlen(path);
    if (size >= sizeof address->sun_path)
        return fail(EINVAL, "the socket path %s is longer than %zu bytes", path,
                    sizeof address->sun_path - 1);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(address->sun_path, path, size);
    if (path[0] == '@')
        address->sun_path[0] = '\0';
    *length = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + size);
    return socket_open(AF_UNIX, type);
}

int unix_listen(const char *path, int type) {
    struct sockaddr_un address;
    socklen_t length = 0;
    int fd = unix_open(path, type, &address, &length);
    if (fd >= 0 && (bind(fd, (struct sockaddr *)&address, length) || listen(fd, SOMAXCONN))) {
        fd_close(&fd);
        return fail_errno("cannot listen on %s", path);
    }
    return fd;
}

int unix_connect(const char *path, int type, instant deadline) {
    struct sockaddr_un address;
    socklen_t length = 0;
    int fd = unix_open(path, type, &address, &length);
    for (unsigned round = 0; fd >= 0 && connect(fd, (struct sockaddr *)&address, length);) {
        int status = errno == EAGAIN ? wait_backoff(&round, deadline) : fail_errno("%s", path);
        if (status < 0) {
            fd_close(&fd);
            return status == -ETIMEDOUT ? fail(ETIMEDOUT, "%s accepts no connections", path)
                                        : status;
        }
    }
    return fd;
}

int unix_credentials(int fd, struct ucred *credentials) {
    socklen_t size = sizeof *credentials;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, credentials, &size))
        return fail_errno("cannot identify the other end of a socket");
    return 0;
}

int unix_peer_pidfd(int fd, pid_t pid) {
    int pidfd = -1;
    socklen_t size = sizeof pidfd;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERPIDFD, &pidfd, &size) && pid > 0)
        pidfd = (int)syscall(SYS_pidfd_open, pid, 0);
    return fd_keep_from_children(pidfd);
}
