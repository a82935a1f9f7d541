/* The daemon's start, its event loop and its end. */
#include "daemon/server/server.h"

#include "base/error.h"
#include "base/file.h"
#include "base/fork.h"
#include "daemon/accounts/children.h"
#include "daemon/keeper/keeper.h"
#include "daemon/recovery/keeping.h"
#include "daemon/reports/audit.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static struct timeval interval(double seconds) {
    long microseconds = (long)(seconds * 1e6);
    return (struct timeval){microseconds / 1000000, microseconds % 1000000};
}

static void start_timer(server *server, enum server_event timer, double seconds) {
    struct timeval delay = interval(seconds);
    if (!evtimer_pending(server->events[timer], NULL))
        event_add(server->events[timer], &delay);
}

/* Connected tenants that hold nothing do not keep us: they reconnect by themselves. */
static void review_idleness(server *server) {
    const state *state = &server->state;
    struct timeval delay = interval(state->accounts.options->idle_exit);
    if (state->accounts.options->idle_exit < 0 || state->accounts.holds ||
        state->accounts.names.published || state->accounts.awaited ||
        state->accounts.configured_jobs || !LIST_EMPTY(&state->scheduler.devices) ||
        !LIST_EMPTY(&state->accounts.ledger.in_children))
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
    if (find_short_ballast(&server->state.accounts.ledger) &&
        !recovery_is_blind(&server->state.accounts))
        start_timer(server, ON_REFILL, seconds);
}

/* A piece can fail while the driver is still taking memory back from a tenant that died. */
static void on_refill(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    ledger *ledger = &((server *)context)->state.accounts.ledger;
    bool added = false;
    for (pool *each = ledger->pools; each < ledger->pools + ledger->pool_count; each++)
        added |= ballast_is_short(each) && ballast_add_piece(each) == 0;
    review_ballast(context, added ? 0 : 0.1);
}

static void free_event(struct event **slot) {
    if (*slot)
        event_free(*slot);
    *slot = NULL;
}

static void on_finding(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    server *server = context;
    ledger_read_survey(&server->state.accounts.ledger);
    if (!server->state.accounts.ledger.survey.done)
        return;
    free_event(&server->surveying); /* the next survey has another fd */
    state_settle(&server->state);
}

static void retry_soon(server *server, enum server_event timer) {
    start_timer(server, timer, 0.1);
}

static void on_children(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    server *server = context;
    children_review(&server->state.accounts.ledger, false);
    server_review(server);
}

void server_review(server *server) {
    state_settle(&server->state);
    const survey *survey = &server->state.accounts.ledger.survey;
    if (survey->pid && !survey->done && !server->surveying)
        server->surveying =
            event_new(server->base, survey->fd, EV_READ | EV_PERSIST, on_finding, server);
    if (server->surveying && !survey->done)
        event_add(server->surveying, NULL);
    review_idleness(server);
    review_ballast(server, 0.001);
    if (!LIST_EMPTY(&server->state.accounts.ledger.in_children))
        start_timer(server, ON_CHILDREN, 1);
    if (line_is_behind())
        retry_soon(server, ON_KEEPER_RETRY);
    succession_review(server);
    if (server->state.ending)
        event_base_loopbreak(server->base);
}

static void on_seats(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    server *server = context;
    scheduler_run(&server->state.scheduler);
    review_idleness(server);
}

static void on_accept(evutil_socket_t listening, short what, void *context) {
    (void)what;
    server *server = context;
    unsigned listener = 0;
    while (server->state.accounts.listeners[listener].fd != listening)
        listener++;
    int fd = socket_accept(listening);
    if (fd >= 0) {
        client_welcome(server, listener, fd);
    } else if (fd != -EAGAIN && fd != -ECONNABORTED) { /* out of fds: do not spin */
        event_del(server->accepting[listener]);
        retry_soon(server, ON_ACCEPT_RETRY);
    }
}

static void on_end(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    ((server *)context)->state.ending = END_STOP;
    event_base_loopbreak(((server *)context)->base);
}

static void on_hang_up(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    server *server = context;
    if (restart_request(&server->state, false) < 0)
        daemon_log("not restarting: %s", carpool_error());
    server_review(server);
}

static bool add_event(struct event **slot, struct event *event) {
    *slot = event;
    return event && event_add(event, NULL) == 0;
}

static void stop_accepting(server *server) {
    for (size_t i = 0; i < MAX_LISTENERS; i++)
        free_event(&server->accepting[i]);
    free_event(&server->knocking);
}

static void on_knock(evutil_socket_t listening, short what, void *context);

/* Also the timer for trying again. */
static void start_accepting(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    server *server = context;
    const state *state = &server->state;
    stop_accepting(server);
    bool good = state->accounts.knocker < 0 ||
                add_event(&server->knocking, event_new(server->base, state->accounts.knocker,
                                                       EV_READ | EV_PERSIST, on_knock, server));
    for (size_t i = 0; i < state->accounts.listener_count; i++)
        good &= add_event(&server->accepting[i],
                          event_new(server->base, state->accounts.listeners[i].fd,
                                    EV_READ | EV_PERSIST, on_accept, server));
    if (!good)
        retry_soon(server, ON_ACCEPT_RETRY);
}

/* A listening socket must leave the event loop before it is closed, since the keeper has it open
 * too. */
void server_mend_listeners(server *server) {
    stop_accepting(server);
    listeners_mend(&server->state.accounts);
    state_settle(&server->state);
    start_accepting(-1, 0, server);
}

static void on_knock(evutil_socket_t listening, short what, void *context) {
    (void)what;
    server *server = context;
    int fd = socket_accept(listening);
    server_mend_listeners(server);
    if (fd < 0 && server->knocking) { /* out of fds, perhaps: do not spin */
        event_del(server->knocking);
        retry_soon(server, ON_ACCEPT_RETRY);
    }
    fd_close(&fd);
    server_review(server);
}

void server_stop_listening(server *server) {
    stop_accepting(server);
    metrics_stop(server->metrics);
    server->metrics = NULL;
}

/* Also the timer for trying again. */
static void on_keeper(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    server *server = context;
    free_event(&server->keeping);
    int status = line_check() ? 0 : keeping_replace_keeper(&server->state.accounts);
    keeping_catch_up(&server->state.accounts);
    if (status < 0 || line_is_behind())
        retry_soon(server, ON_KEEPER_RETRY);
    if (status == 0 &&
        !add_event(&server->keeping,
                   event_new(server->base, line_socket(), EV_READ | EV_PERSIST, on_keeper, server)))
        retry_soon(server, ON_KEEPER_RETRY);
}

static int set_up_events(server *server) {
    struct event_base *base = server->base = event_base_new();
    if (!base)
        return fail(ENOMEM, "cannot make an event loop");
    struct event **events = server->events;
    events[ON_ACCEPT_RETRY] = evtimer_new(base, start_accepting, server);
    events[ON_IDLE] = evtimer_new(base, on_end, server);
    events[ON_REFILL] = evtimer_new(base, on_refill, server);
    events[ON_KEEPER_RETRY] = evtimer_new(base, on_keeper, server);
    events[ON_CHILDREN] = evtimer_new(base, on_children, server);
    events[ON_SEATS] =
        event_new(base, server->state.scheduler.events, EV_READ | EV_PERSIST, on_seats, server);
    events[ON_TERMINATE] = evsignal_new(base, SIGTERM, on_end, server);
    events[ON_INTERRUPT] = evsignal_new(base, SIGINT, on_end, server);
    events[ON_HANG_UP] = evsignal_new(base, SIGHUP, on_hang_up, server);
    bool good = true;
    for (int i = 0; i < SERVER_EVENTS && good; i++)
        good = events[i] && (i < SERVER_TIMERS || event_add(events[i], NULL) == 0);
    return good ? clients_recall(server) : fail(ENOMEM, "cannot watch for events");
}

/* A later daemon serves its tenants even if something has taken the port. */
static int start_metrics(server *server) {
    int status = metrics_start(&server->state, server->base, &server->metrics);
    if (status < 0 && server->state.accounts.restarts)
        daemon_log("no metrics: %s", carpool_error());
    return server->state.accounts.restarts ? 0 : status;
}

static void unblock(int signal_number) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, signal_number);
    sigprocmask(SIG_UNBLOCK, &signals, NULL);
}

/* `source` is the socket to a keeper or a predecessor, or -1. Nothing is said to the keeper until
 * all is well, so a failure loses nothing. */
static int take_up_state(server *server, int source, bool succeeds) {
    state *state = &server->state;
    store kept = {0};
    int keeper = succeeds ? -1 : source;
    pid_t keeper_pid = 0;
    int status = succeeds ? succession_begin(source) : 0;
    if (status == 0 && source >= 0)
        status = keeping_receive(source, &kept, &keeper_pid, &state->fell_back);
    if (status == 0)
        status = state_set_up(state, &kept);
    if (status == 0)
        status = set_up_events(server);
    if (status == 0 && succeeds)
        status = succession_complete(source, &keeper, &keeper_pid);
    if (succeeds)
        fd_close(&source);
    if (status == 0)
        status = start_metrics(server);
    if (status == 0)
        line_open(keeper, keeper_pid, &kept, !succeeds);
    store_clear(&kept);
    return status;
}

static int start(server *server, const daemon_options *options, int source, bool succeeds) {
    state *state = &server->state;
    state_begin(state, options);
    int status = take_up_state(server, source, succeeds);
    if (status < 0)
        return status;
    if (options->command)
        on_keeper(-1, 0, server);
    listeners_expect_knocks(&state->accounts);
    server_mend_listeners(server);
    note_standing_fds(state);
    server_review(server);
    unblock(SIGHUP);
    if (state->accounts.restarts)
        daemon_log("serving again as pid %d; segments: %zu", getpid(),
                   state->accounts.names.published);
    else
        options->ready(state->accounts.listeners->path);
    return 0;
}

/* After a failure, a later daemon leaves the sockets and the keeper to the next. */
static void tear_down(server *server) {
    state *state = &server->state;
    succession_abandon(server);
    server_stop_listening(server);
    if (state->ending == END_STOP || !state->accounts.restarts)
        listeners_remove(&state->accounts);
    line_close(state->ending == END_STOP ? state->exit_pipe[1] : -1);
    clients_clear(server);
    free_event(&server->surveying);
    free_event(&server->keeping);
    for (int i = 0; i < SERVER_EVENTS; i++)
        free_event(&server->events[i]);
    state_clear(state);
    if (server->base)
        event_base_free(server->base);
}

/* Leaving the restart to the keeper is dying on purpose, so the two take the same path. A loop that
 * fails does too. */
static int serve(const daemon_options *options, int source, bool succeeds) {
    static server server;
    unblock(SIGTERM);
    unblock(SIGINT);
    unblock(SIGCHLD);
    int status = start(&server, options, source, succeeds);
    if (status == 0 && (event_base_dispatch(server.base) < 0 || server.state.ending != END_STOP))
        _exit(server.state.ending != END_HAND_OVER);
    tear_down(&server);
    return status == -EALREADY && options->detached ? 0 : status;
}

bool daemon_is_successor(void) {
    return getenv(KEEPER_VARIABLE);
}

int daemon_run(const daemon_options *options) {
    allow_more_fds(UINT64_MAX);
    int predecessor = keeper_inherited_socket("successor");
    if (predecessor >= 0)
        return serve(options, predecessor, true);
    int keeper = keeper_inherited_socket("daemon");
    if (keeper < 0 && options->command &&
        (keeper = keeper_run(options, keeper_inherited_socket("keeper"))) < 0)
        return keeper;
    return serve(options, keeper, false);
}
