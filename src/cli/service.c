/* daemon and stop. The library starts a daemon with --detach, which is not for people. */
#include "base/file.h"
#include "base/settings.h"
#include "cli/cli.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DETACHED_IDLE_EXIT 10.0

static int parse_sizes(const arguments *arguments, daemon_options *options) {
    int status = 0;
    for (int i = 0; i < arguments->pools.count && status == 0; i++) {
        const char *text = arguments->pools.values[i];
        size_rule *rule = &options->pools[options->pool_count++];
        status = parse_rule(text, false, rule);
        if (!strchr(text, '=') || rule->size.unit == QUOTA_UNLIMITED)
            return fail(EINVAL, "--pool takes DEVICE=SIZE, such as host=16G, not \"%s\"", text);
    }
    for (int i = 0; i < arguments->quotas.count && status == 0; i++)
        status =
            parse_rule(arguments->quotas.values[i], true, &options->quotas[options->quota_count++]);
    return status;
}

static void announce(const char *socket_path) {
    fprintf(stderr, "carpool: serving %s\n", socket_path);
}

/* The starter waits for this. */
static void close_standard_error(const char *socket_path) {
    (void)socket_path;
    dup2(STDOUT_FILENO, STDERR_FILENO);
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
    close_other_fds(-1);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    return 0;
}

int command_daemon(const arguments *arguments) {
    daemon_options options = {.idle_exit = arguments->detach ? DETACHED_IDLE_EXIT : -1,
                              .reserve = arguments->reserve,
                              .metrics = arguments->metrics,
                              .yield = arguments->detach,
                              .ready = arguments->detach ? close_standard_error : announce};
    int status = arguments->idle_exit ? parse_seconds(arguments->idle_exit, &options.idle_exit) : 0;
    if (status == 0)
        status = parse_sizes(arguments, &options);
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

int command_restart(const arguments *arguments) {
    (void)arguments;
    return fail(ENOTSUP, "not written yet");
}
