/* How a keeper and a daemon start each other. */
#include "base/error.h"
#include "base/fork.h"
#include "base/text.h"
#include "daemon/keeper/keeper.h"
#include "protocol/kept_state.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

void daemon_log(const char *format, ...) {
    char line[ERROR_CAPACITY];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    text_make_printable(line);
    if (poll(&(struct pollfd){STDERR_FILENO, POLLOUT, 0}, 1, 0) > 0)
        fprintf(stderr, "carpool: %s\n", line);
}

int keeper_inherited_socket(const char *role) {
    const char *value = getenv(KEEPER_VARIABLE);
    size_t length = strlen(role);
    if (!value || strncmp(value, role, length) != 0 || value[length] != ':')
        return -1;
    int socket = (int)strtol(value + length + 1, NULL, 10);
    fcntl(socket, F_SETFD, FD_CLOEXEC);
    return socket;
}

/* Fork handlers are not run, since a daemon may have a driver's. */
static pid_t start_installed(const daemon_options *options, const char *role, int socket) {
    char value[32];
    text_format(value, sizeof value, "%s:%d", role, socket);
    if (setenv(KEEPER_VARIABLE, value, true) || fcntl(socket, F_SETFD, 0))
        return fail_errno("cannot start the %s", role);
    pid_t pid = 0;
    errno = posix_spawn(&pid, options->command[0], NULL, NULL, options->command, environ);
    if (errno && strcmp(role, "keeper") == 0)
        errno = posix_spawn(&pid, "/proc/self/exe", NULL, NULL, options->command, environ);
    return errno ? fail_errno("cannot start %s", options->command[0]) : pid;
}

pid_t keeper_spawn(const daemon_options *options, const char *role, int *socket) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return fail_errno("cannot make a socket");
    pid_t pid = role ? start_installed(options, role, ends[1]) : fork();
    if (pid < 0 && !role)
        pid = fail_errno("cannot start the daemon");
    fd_close(&ends[pid != 0]);
    if (pid < 0)
        fd_close(&ends[0]);
    *socket = ends[pid == 0];
    return pid;
}
