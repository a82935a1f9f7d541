/* The thread that serves an engine's sockets, so that the program need make no call. */
#include "base/error.h"
#include "base/fork.h"
#include "transfer/link.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#define HANDSHAKE_LIMIT (10 * SECOND)
#define MAX_STRANGERS 128
#define CROWDED_HANDSHAKE_LIMIT SECOND
#define ACCEPT_PAUSE (10 * MILLISECOND)

bool progress_watch(carpool_engine *engine, int operation, watch *watch, uint32_t events) {
    struct epoll_event event = {.events = events, .data.ptr = watch};
    return watch->fd < 0 || epoll_ctl(engine->epoll_fd, operation, watch->fd, &event) == 0;
}

static bool watch_listeners(carpool_engine *engine, int operation) {
    bool first = progress_watch(engine, operation, &engine->listeners[0], EPOLLIN);
    return progress_watch(engine, operation, &engine->listeners[1], EPOLLIN) && first;
}

void progress_stop_listening(carpool_engine *engine) {
    watch_listeners(engine, EPOLL_CTL_DEL);
    fd_close(&engine->listeners[0].fd);
    fd_close(&engine->listeners[1].fd);
}

void progress_wake(carpool_engine *engine) {
    if (engine->wake_fd >= 0)
        eventfd_write(engine->wake_fd, 1);
}

static void accept_one(carpool_engine *engine, const watch *listener) {
    int fd = engine->strangers < MAX_STRANGERS ? socket_accept(listener->fd) : -EMFILE;
    if (fd >= 0) {
        handshake_accept(engine, fd, listener == &engine->listeners[0]);
    } else if (fd != -EAGAIN && fd != -ECONNABORTED) {
        watch_listeners(engine, EPOLL_CTL_DEL);
        engine->accept_after = clock_now() + ACCEPT_PAUSE;
    }
    progress_wake(engine); /* there is a new time limit, and this may be another thread */
}

void progress_run(carpool_engine *engine) {
    struct epoll_event events[32];
    int count = epoll_wait(engine->epoll_fd, events, COUNT_OF(events), 0);
    for (int i = 0; i < count; i++) {
        const watch *watch = events[i].data.ptr;
        if (watch->peer) /* which also keeps it alive for the rest of this batch */
            link_attend(watch->peer);
        if (!watch->peer)
            accept_one(engine, watch);
        else if (watch == &watch->peer->process)
            shutdown(watch->peer->socket.fd, SHUT_RD); /* a child may have kept the other end */
        else if (events[i].events != EPOLLOUT)
            link_receive(watch->peer);
    }
}

/* Drops strangers who take too long, and resumes accepting. Gives the time to look again. */
static instant review_time_limits(carpool_engine *engine) {
    instant now = clock_now(), next = NEVER;
    instant limit = engine->strangers < MAX_STRANGERS ? HANDSHAKE_LIMIT : CROWDED_HANDSHAKE_LIMIT;
    carpool_peer *peer = engine->strangers ? LIST_FIRST(&engine->peers) : NULL;
    for (; peer; peer = LIST_NEXT(peer, link)) {
        if (peer->state >= LINK_OPEN)
            continue;
        if (now - peer->since >= limit)
            link_abandon(peer, "it did not finish the handshake");
        else
            next = MIN(next, peer->since + limit);
    }
    if (engine->accept_after && now >= engine->accept_after) {
        watch_listeners(engine, EPOLL_CTL_ADD);
        engine->accept_after = 0;
    }
    return engine->accept_after ? MIN(next, engine->accept_after) : next;
}

static void close_fds(carpool_engine *engine) {
    fd_close(&engine->epoll_fd);
    fd_close(&engine->wake_fd);
}

static void *serve(void *context) {
    carpool_engine *engine = context;
    engine_lock(engine);
    engine->progress_id = (pid_t)syscall(SYS_gettid);
    struct pollfd fds[] = {{.fd = engine->epoll_fd, .events = POLLIN},
                           {.fd = engine->wake_fd, .events = POLLIN}};
    while (!engine->closed || !LIST_EMPTY(&engine->peers)) {
        instant next = review_time_limits(engine);
        engine_unlock(engine);
        int wait = next == NEVER ? -1 : (int)(MAX(next - clock_now(), 0) / MILLISECOND) + 1;
        eventfd_t wakes = 0;
        if (poll(fds, COUNT_OF(fds), wait) > 0 && fds[1].revents)
            eventfd_read(fds[1].fd, &wakes);
        engine_lock(engine);
        progress_run(engine);
    }
    close_fds(engine);
    engine->references--;
    engine_unlock(engine);
    return NULL;
}

int progress_start(carpool_engine *engine) {
    fork_lock();
    engine->epoll_fd = fd_keep_from_children(epoll_create1(EPOLL_CLOEXEC));
    engine->wake_fd = fd_keep_from_children(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    fork_unlock();
    int status =
        engine->epoll_fd < 0 || engine->wake_fd < 0 || !watch_listeners(engine, EPOLL_CTL_ADD)
            ? fail_errno("cannot watch sockets")
            : thread_start(&engine->progress, "carpool-engine", serve, engine);
    if (status < 0) {
        close_fds(engine);
        return status;
    }
    engine->references++;
    engine->progress_joinable = true;
    for (unsigned round = 0; !engine->progress_id;)
        engine_backoff(engine, &round, NEVER);
    return 0;
}
