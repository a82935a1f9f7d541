/* Sockets. None blocks or raises SIGPIPE, and every fd made here is kept from children. */
#pragma once

#include "base/wait.h"

#include <stddef.h>
#include <sys/socket.h>
#include <sys/types.h>

#define ADDRESS_CAPACITY 272
#define MAX_FDS 2

/* The fds that travel with one message. */
typedef struct fd_list {
    int count;
    int fds[MAX_FDS];
    bool truncated; /* more were sent, but this process is at its limit */
} fd_list;

void fd_list_add(fd_list *list, int fd);
/* Removes the first and gives it to the caller, or gives -1. */
int fd_list_take(fd_list *list);
void fd_list_close(fd_list *list);

/* These give the bytes moved, or a negative errno without a message. `fds` may be NULL. */
ssize_t socket_send(int fd, const void *bytes, size_t size, const fd_list *fds);
ssize_t socket_receive(int fd, void *bytes, size_t size, fd_list *fds);
int socket_accept(int listener);

/* Sends or receives all the bytes. Gives 0, -ECONNRESET or what a wait gives, without a message. */
int socket_move_fully(int fd, bool sending, void *bytes, size_t size, instant deadline);

/* Gives an fd or a failure. */
int socket_open(int family, int type);

/* These give an fd or a failure. A path that begins with '@' is in the abstract namespace. */
int unix_listen(const char *path, int type);
int unix_connect(const char *path, int type, instant deadline);
int tcp_listen(const char *address);
int tcp_connect(const char *address, instant deadline);

/* The address by which others reach a listener. `advertise` may be NULL. */
int tcp_public_address(int listener, const char *advertise, char address[ADDRESS_CAPACITY]);

/* Has small messages sent at once; and the kernel end the connection if the other machine is silent
 * for `timeout`, which may be NEVER. */
void tcp_tune(int fd, instant timeout);

/* Another connection to where `fd` leads. Gives an fd or a failure. */
int tcp_connect_again(int fd, instant deadline);

/* The numeric address of each end of a connection, in brackets if it is IPv6. */
bool tcp_own_host(int fd, char *host, size_t capacity);
bool tcp_far_host(int fd, char *host, size_t capacity);

/* Whether both ends are in this network namespace. */
bool tcp_is_to_self(int fd);

/* Like socket_send() and socket_receive(), for scattered memory. */
ssize_t socket_move(int fd, bool sending, struct iovec *parts, size_t count);

/* A connected pair of Unix stream sockets. */
int unix_pair(int ends[2]);

/* Who is at the other end of a Unix socket, by the kernel's word. The pid is 0 if that process is
 * outside our pid namespace. */
int unix_credentials(int fd, struct ucred *credentials);

/* An fd that becomes readable when that process ends, or -1 if the kernel gives none. */
int unix_peer_pidfd(int fd, pid_t pid);
