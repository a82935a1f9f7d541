/* The daemon's sockets, signals and event loop. */
#include "base/error.h"
#include "base/fork.h"
#include "base/settings.h"
#include "base/text.h"
#include "daemon/metrics.h"
#include "daemon/scheduler.h"

#include <event2/event.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum server_event {
    ON_ACCEPT,
    ON_ACCEPT_RETRY,
    ON_IDLE,
    ON_REFILL,
    ON_SEATS,
    ON_TERMINATE,
    ON_INTERRUPT,
    SERVER_EVENTS
};

typedef struct server {
    const daemon_options *options;
    state state;
    char path[PATH_MAX];
    int lock_fd;
    int listener;
    struct event_base *base;
    struct event *events[SERVER_EVENTS];
    struct event *surveying;
    metrics *metrics;
    LIST_HEAD(, client) clients;
} server;

typedef struct client {
    LIST_ENTRY(client) link;
    server *server;
    tenant *tenant;
    int fd;
    int pidfd; /* a child may keep the socket open, so only this tells of the tenant's death */
    struct event *readable, *died;
} client;

static struct timeval interval(double seconds) {
    long microseconds = (long)(seconds * 1e6);
    return (struct timeval){microseconds / 1000000, microseconds % 1000000};
}

/* Connected tenants that hold nothing do not keep us: they reconnect by themselves. */
static void review_idleness(server *server) {
    struct timeval delay = interval(server->options->idle_exit);
    if (server->options->idle_exit < 0 || server->state.holds || server->state.names.published ||
        server->state.configured_jobs || !LIST_EMPTY(&server->state.vehicles))
        event_del(server->events[ON_IDLE]);
    else
        event_add(server->events[ON_IDLE], &delay);
}

static pool *find_short_ballast(ledger *ledger) {
    for (size_t i = 0; i < ledger->pool_count; i++)
        if (ballast_is_short(&ledger->pools[i]))
            return &ledger->pools[i];
    return NULL;
}

static void review_ballast(server *server, double seconds) {
    struct timeval delay = interval(seconds);
    if (find_short_ballast(&server->state.ledger) &&
        !evtimer_pending(server->events[ON_REFILL], NULL))
        event_add(server->events[ON_REFILL], &delay);
}

/* A piece can fail while the driver is still taking memory back from a tenant that died. */
static void on_refill(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    ledger *ledger = &((server *)context)->state.ledger;
    bool added = false;
    for (pool *each = ledger->pools; each < ledger->pools + ledger->pool_count; each++)
        added |= ballast_is_short(each) && ballast_add_piece(each) == 0;
    review_ballast(context, added ? 0 : 0.1);
}

static void on_finding(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    server *server = context;
    ledger_read_survey(&server->state.ledger);
    if (server->state.ledger.survey.done)
        event_del(server->surveying);
}

static void review(server *server) {
    const survey *survey = &server->state.ledger.survey;
    if (survey->pid && !survey->done && !server->surveying) {
        server->surveying =
            event_new(server->base, survey->fd, EV_READ | EV_PERSIST, on_finding, server);
        if (server->surveying)
            event_add(server->surveying, NULL);
    }
    review_idleness(server);
    review_ballast(server, 0.001);
}

static void client_destroy(client *client) {
    if (client->tenant)
        tenant_destroy(client->tenant);
    if (client->readable)
        event_free(client->readable);
    if (client->died)
        event_free(client->died);
    fd_close(&client->fd);
    fd_close(&client->pidfd);
    LIST_REMOVE(client, link);
    review(client->server);
    free(client);
}

static void on_death(evutil_socket_t fd, short what, void *client) {
    (void)fd, (void)what;
    client_destroy(client);
}

/* One request a turn, so that a busy client cannot starve the others. */
static void on_request(evutil_socket_t fd, short what, void *context) {
    (void)what;
    client *client = context;
    server *server = client->server;
    exchange exchange = {.tenant = client->tenant};
    ssize_t size =
        socket_receive(fd, &exchange.request, sizeof exchange.request, &exchange.request_fds);
    if (size == -EAGAIN)
        return;
    if (size > 0) {
        request_serve(&exchange);
        size = socket_send(fd, &exchange.reply, sizeof exchange.reply, &exchange.reply_fds);
    }
    fd_list_close(&exchange.request_fds);
    fd_list_close(&exchange.reply_fds);
    if (size <= 0 && client->tenant->anchored && client->died)
        event_del(client->readable);
    else if (size <= 0) /* it has gone, or leaves its replies unread */
        client_destroy(client);
    review(server);
    if (server->state.stopping)
        event_base_loopbreak(server->base);
}

static void on_seats(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    server *server = context;
    scheduler_run(&server->state);
    review_idleness(server);
}

static int identify(int fd, credentials *who) {
    struct ucred peer;
    int status = unix_credentials(fd, &peer);
    if (status < 0)
        return status;
    *who = (credentials){.pid = peer.pid, .uid = peer.uid, .gid = peer.gid};
    socklen_t size = 0;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, NULL, &size) == 0 || errno != ERANGE)
        return 0;
    who->groups = malloc(size);
    if (who->groups && getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, who->groups, &size) == 0)
        who->group_count = size / sizeof(gid_t);
    return 0;
}

static bool watch(client *client, struct event **event, int fd, event_callback_fn callback) {
    *event = event_new(client->server->base, fd, EV_READ | EV_PERSIST, callback, client);
    return *event && event_add(*event, NULL) == 0;
}

static void welcome(server *server, int fd) {
    client *client = calloc(1, sizeof *client);
    if (!client) {
        fd_close(&fd);
        return;
    }
    *client = (struct client){.server = server, .fd = fd, .pidfd = -1};
    LIST_INSERT_HEAD(&server->clients, client, link);
    credentials who = {0};
    if (identify(fd, &who) < 0 || tenant_create(&server->state, &who, &client->tenant) < 0) {
        free(who.groups);
        client_destroy(client);
        return;
    }
    client->pidfd = unix_peer_pidfd(fd, who.pid);
    if (!watch(client, &client->readable, fd, on_request) ||
        (client->pidfd >= 0 && !watch(client, &client->died, client->pidfd, on_death)))
        client_destroy(client);
}

static void on_accept(evutil_socket_t listener, short what, void *context) {
    (void)what;
    server *server = context;
    int fd = socket_accept(listener);
    if (fd >= 0) {
        welcome(server, fd);
    } else if (fd != -EAGAIN && fd != -ECONNABORTED) { /* out of fds: do not spin */
        struct timeval pause = interval(0.1);
        event_del(server->events[ON_ACCEPT]);
        event_add(server->events[ON_ACCEPT_RETRY], &pause);
    }
}

static void on_accept_retry(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    event_add(((server *)context)->events[ON_ACCEPT], NULL);
}

static void on_end(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    event_base_loopbreak(((server *)context)->base);
}

/* The lock file is never removed, so its holder alone may replace the socket. */
static int take_socket(server *server) {
    char lock_path[PATH_MAX + 8];
    text_format(lock_path, sizeof lock_path, "%s.lock", server->path);
    server->lock_fd = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (server->lock_fd < 0)
        return fail_errno("cannot make %s", lock_path);
    if (flock(server->lock_fd, LOCK_EX | LOCK_NB))
        return errno == EWOULDBLOCK
                   ? fail(EALREADY, "a daemon already serves %s; see 'carpool stop'", server->path)
                   : fail_errno("cannot lock %s", lock_path);
    struct stat old;
    if (lstat(server->path, &old) == 0 && !S_ISSOCK(old.st_mode))
        return fail(EEXIST, "%s exists and is not a socket", server->path);
    unlink(server->path);
    mode_t previous = umask(0111); /* the folder says who may connect */
    server->listener = unix_listen(server->path, SOCK_SEQPACKET);
    umask(previous);
    return MIN(server->listener, 0);
}

static int set_up_events(server *server) {
    struct event_base *base = server->base = event_base_new();
    if (!base)
        return fail(ENOMEM, "cannot make an event loop");
    struct event **events = server->events;
    events[ON_ACCEPT] = event_new(base, server->listener, EV_READ | EV_PERSIST, on_accept, server);
    events[ON_ACCEPT_RETRY] = evtimer_new(base, on_accept_retry, server);
    events[ON_IDLE] = evtimer_new(base, on_end, server);
    events[ON_REFILL] = evtimer_new(base, on_refill, server);
    events[ON_SEATS] =
        event_new(base, server->state.seat_events, EV_READ | EV_PERSIST, on_seats, server);
    events[ON_TERMINATE] = evsignal_new(base, SIGTERM, on_end, server);
    events[ON_INTERRUPT] = evsignal_new(base, SIGINT, on_end, server);
    for (int i = 0; i < SERVER_EVENTS; i++) {
        bool timer = i == ON_ACCEPT_RETRY || i == ON_IDLE || i == ON_REFILL;
        if (!events[i] || (!timer && event_add(events[i], NULL)))
            return fail(ENOMEM, "cannot watch for events");
    }
    int status = metrics_start(&server->state, base, &server->metrics);
    review(server);
    return status;
}

static void tear_down(server *server) {
    if (server->listener >= 0)
        unlink(server->path);
    fd_close(&server->lock_fd); /* a successor may start while we free */
    client *each = NULL, *next = NULL;
    LIST_FOREACH_SAFE(each, &server->clients, link, next)
        client_destroy(each);
    if (server->surveying)
        event_free(server->surveying);
    metrics_stop(server->metrics);
    state_clear(&server->state);
    for (int i = 0; i < SERVER_EVENTS; i++)
        if (server->events[i])
            event_free(server->events[i]);
    if (server->base)
        event_base_free(server->base);
    fd_close(&server->listener);
}

static void raise_fd_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

int daemon_run(const daemon_options *options) {
    server server = {.options = options, .lock_fd = -1, .listener = -1};
    raise_fd_limit();
    int status = state_set_up(&server.state, options);
    if (status == 0)
        status = settings_socket_path(server.path);
    if (status == 0)
        status = take_socket(&server);
    if (status == 0)
        status = state_reserve(&server.state);
    if (status == 0)
        status = set_up_events(&server);
    if (status == 0) {
        options->ready(server.path);
        if (event_base_dispatch(server.base) < 0)
            status = fail(EIO, "the event loop failed");
    }
    tear_down(&server);
    return status == -EALREADY && options->yield ? 0 : status;
}
