/* daemon and stop. The library starts a daemon with --detach, which is not for people. */
#include "base/settings.h"
#include "base/text.h"
#include "cli/cli.h"
#include "daemon/daemon.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DETACHED_IDLE_EXIT 10.0

static int parse_pool(const char *text, daemon_options *options) {
    const char *equals = strchr(text, '=');
    if (!equals)
        return fail(EINVAL, "--pool takes DEVICE=SIZE, such as host=16G, not \"%s\"", text);
    char name[DEVICE_NAME_CAPACITY];
    text_format(name, sizeof name, "%.*s", (int)(equals - text), text);
    const device *device = NULL;
    int status = device_find(name, &device);
    if (status < 0)
        return status;
    size_t index = 0;
    while (device_at(index) != device)
        index++;
    uint64_t total = 0, available = 0;
    device->measure(&total, &available);
    options->pool_given[index] = true;
    status = size_parse(equals + 1, total, &options->pool[index]);
    if (status == 0 && options->pool[index] > total)
        return fail(EINVAL, "a pool of %s is larger than %s, which has %s",
                    size_format(options->pool[index]).text, device->name, size_format(total).text);
    return status;
}

static int parse_seconds(const char *text, double *seconds) {
    char *end = NULL;
    *seconds = strtod(text, &end);
    if (end == text || *end || !(*seconds > 0 && *seconds < 1e9))
        return fail(EINVAL, "\"%s\" is not a positive number of seconds", text);
    return 0;
}

static void announce(const char *socket_path) {
    fprintf(stderr, "carpool: serving %s\n", socket_path);
}

/* The starter waits for this. */
static void close_standard_error(const char *socket_path) {
    (void)socket_path;
    dup2(STDOUT_FILENO, STDERR_FILENO);
}

static void close_inherited_fds(void) {
    DIR *listing = opendir("/proc/self/fd");
    if (!listing)
        return;
    for (const struct dirent *each = readdir(listing); each; each = readdir(listing)) {
        int fd = (int)strtol(each->d_name, NULL, 10);
        if (fd > STDERR_FILENO && fd != dirfd(listing))
            close(fd);
    }
    closedir(listing);
}

/* Sheds what came from the starter: its session, fds, folder and signal settings. */
static int detach(void) {
    pid_t pid = fork();
    if (pid > 0)
        _exit(0);
    int null = pid < 0 ? -1 : open("/dev/null", O_RDWR);
    if (null < 0 || setsid() < 0 || chdir("/") || dup2(null, STDIN_FILENO) < 0 ||
        dup2(null, STDOUT_FILENO) < 0)
        return fail_errno("cannot detach");
    close_inherited_fds();
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    return 0;
}

int command_daemon(const arguments *arguments) {
    daemon_options options = {.idle_exit = arguments->detach ? DETACHED_IDLE_EXIT : -1,
                              .yield = arguments->detach,
                              .ready = arguments->detach ? close_standard_error : announce};
    int status = arguments->idle_exit ? parse_seconds(arguments->idle_exit, &options.idle_exit) : 0;
    for (int i = 0; i < arguments->pool_count && status == 0; i++)
        status = parse_pool(arguments->pools[i], &options);
    if (status == 0 && arguments->detach)
        status = detach();
    signal(SIGPIPE, SIG_IGN);
    return status < 0 ? status : daemon_run(&options);
}

int command_stop(const arguments *arguments) {
    int status = carpool_private_stop_daemon(arguments->force);
    if (status != -ECONNREFUSED || setting_get(SETTING_SOCKET))
        return status;
    puts("no daemon is running");
    return 0;
}
