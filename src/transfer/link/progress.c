#include "transfer/link/progress.h"

#include "base/error.h"
#include "transfer/link/muting.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#define HANDSHAKE_LIMIT (10 * SECOND)
#define MAX_HANDSHAKES 128
#define CROWDED_HANDSHAKE_LIMIT SECOND
#define ACCEPT_PAUSE (10 * MILLISECOND)
#define POLLS_PER_CLOCK 8
#define POLLS_PER_ROUND 32
#define LONGEST_DOZE (400 * MICROSECOND)
#define DOZE_TIME (5 * MILLISECOND) /* in all */

static bool watch_listeners(carpool_engine *engine, int operation) {
    bool done = true;
    for (size_t i = 0; i < COUNT_OF(engine->listeners); i++)
        done &= watch_change(engine, operation, engine->listeners[i], &engine->listener_watches[i],
                             EPOLLIN);
    return done;
}

void progress_stop_listening(carpool_engine *engine) {
    watch_listeners(engine, EPOLL_CTL_DEL);
    fd_close(&engine->listeners[0]);
    fd_close(&engine->listeners[1]);
}

/* Ends handshakes that take too long, and resumes accepting. */
static instant review_handshakes(carpool_engine *engine, instant now) {
    instant next = NEVER;
    instant limit = engine->handshakes < MAX_HANDSHAKES ? HANDSHAKE_LIMIT : CROWDED_HANDSHAKE_LIMIT;
    carpool_peer *peer = engine->handshakes ? LIST_FIRST(&engine->peers) : NULL;
    for (; peer; peer = LIST_NEXT(peer, link)) {
        if (peer->stage >= LINK_OPEN)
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

/* Until its hello, a peer is known by where it connects from. */
static bool take_connection(carpool_engine *engine, connection fresh) {
    carpool_peer *peer = NULL;
    if (!fresh.local)
        tcp_tune(fresh.fd, engine->peer_timeout);
    if (!fresh.local && engine->encrypts && connection_accept_tls(&fresh, engine->tls_key) < 0) {
        connection_close(&fresh);
        return false;
    }
    if (link_create(engine, fresh, &peer) != 0)
        return false;
    if (!fresh.local)
        tcp_far_host(fresh.fd, peer->address, sizeof peer->address);
    return true;
}

static void accept_one(carpool_engine *engine, bool local) {
    int fd =
        engine->handshakes < MAX_HANDSHAKES ? socket_accept(engine->listeners[!local]) : -EMFILE;
    if (fd >= 0) {
        engine->handshakes += take_connection(engine, (connection){.fd = fd, .local = local});
    } else if (fd != -EAGAIN && fd != -ECONNABORTED) {
        watch_listeners(engine, EPOLL_CTL_DEL);
        engine->accept_after = clock_now() + ACCEPT_PAUSE;
    }
    timer_set(engine, &engine->handshake_timer, review_handshakes, clock_now() + ACCEPT_PAUSE);
}

static void note_death(carpool_peer *peer) {
    connection_shut(&peer->connection, SHUT_RD); /* a child may have kept the other end */
    watch_change(peer->engine, EPOLL_CTL_DEL, peer->pidfd, NULL, 0);
}

bool progress_run(carpool_engine *engine) {
    struct epoll_event events[32];
    int count = epoll_wait(engine->poller.epoll_fd, events, COUNT_OF(events), 0);
    for (int i = 0; i < count; i++) {
        const watch *watch = events[i].data.ptr;
        if (!watch && !pthread_equal(pthread_self(), engine->progress))
            eventfd_write(engine->poller.wake_fd, 1); /* that was the progress thread's wake */
        if (!watch)
            continue;
        if (watch->peer) /* which also keeps it alive for the rest of this batch */
            link_schedule(watch->peer);
        if (watch->peer && watch->peer->paused && (events[i].events & ~EPOLLOUT))
            link_take_the_rest(watch->peer);
        if (watch == &engine->mute_watch)
            muting_review(engine);
        else if (!watch->peer)
            accept_one(engine, watch == &engine->listener_watches[0]);
        else if (watch == &watch->peer->process_watch)
            note_death(watch->peer);
        else if (events[i].events != EPOLLOUT)
            link_receive(watch->peer);
    }
    return count > 0;
}

void progress_expect_more(carpool_peer *peer) {
    carpool_engine *engine = peer->engine;
    if (muting_note_frame(peer, true))
        return;
    if (engine->served && engine->served != peer)
        link_unmute(engine->served);
    engine->served = peer;
}

static void serve_the_rest(carpool_engine *engine, unsigned polls, instant now) {
    bool alone =
        engine->served && engine->served->muted && !LIST_NEXT(LIST_FIRST(&engine->peers), link);
    if (polls % (alone ? 8 * POLLS_PER_ROUND : POLLS_PER_ROUND) == 0)
        progress_run(engine);
    if (polls % POLLS_PER_CLOCK == 0)
        timers_run(engine, now);
}

/* Sleeps on the link itself, which saves the progress thread's wake. Another thread that read the
 * answer could not end that sleep, so it is short, and only for the link's one request. */
static bool doze(carpool_peer *peer, instant now, instant deadline) {
    if (peer->waits != 1 || now >= deadline || !muting_begin_doze(peer, now))
        return false;
    carpool_engine *engine = peer->engine;
    struct pollfd socket = {peer->connection.fd, POLLIN, 0};
    engine_release(engine);
    ppoll(&socket, 1, &(struct timespec){.tv_nsec = MIN(deadline - now, LONGEST_DOZE)}, NULL);
    engine_lock(engine);
    return true;
}

void progress_await(carpool_engine *engine, carpool_peer *peer, bool (*is_done)(void *context),
                    void *context, instant deadline) {
    instant now = clock_now(), polls_until = MIN(deadline, now + POLL_TIME);
    deadline = MIN(deadline, now + DOZE_TIME);
    for (unsigned polls = 1; !is_done(context) && !peer->end_reason; polls++) {
        if (link_receive(peer) && !peer->end_reason)
            muting_note_poll(peer, now);
        if (is_done(context))
            return;
        if (now < polls_until && !wait_should_sleep(now)) {
            bool has_yielded = engine_pause(engine);
            now = has_yielded || polls % POLLS_PER_CLOCK == 0 ? clock_now() : now;
        } else if (doze(peer, now, deadline)) {
            now = clock_now();
        } else {
            link_unmute(peer);
            return;
        }
    }
}

/* Follows progress_expect_more(), until POLL_TIME passes without a byte. */
static void poll_served(carpool_engine *engine) {
    instant now = clock_now(), heard_at = now;
    const carpool_peer *last = NULL; /* only compared */
    for (unsigned polls = 1; engine->served; polls++) {
        carpool_peer *peer = engine->served;
        heard_at = peer == last ? heard_at : now;
        last = peer;
        if (now >= heard_at + POLL_TIME || wait_should_sleep(now)) {
            link_unmute(peer);
            engine->served = NULL;
            return;
        }
        if (link_receive(peer) && !peer->end_reason) {
            muting_note_poll(peer, now);
            heard_at = now;
        }
        bool has_yielded = engine_pause(engine);
        now = has_yielded || polls % POLLS_PER_CLOCK == 0 ? clock_now() : now;
        serve_the_rest(engine, polls, now);
    }
}

static void close_fds(carpool_engine *engine) {
    poller_close(&engine->poller);
    fd_close(&engine->mute_fd);
}

/* The events of a wait are read again under the lock, since a link may have gone meanwhile. */
static void *serve(void *context) {
    carpool_engine *engine = context;
    engine_serve_all_links();
    engine_lock(engine);
    engine->progress_id = (pid_t)syscall(SYS_gettid);
    while (!engine->closed || !LIST_EMPTY(&engine->peers)) {
        poller_wait(engine, &engine->poller, &(struct epoll_event){0}, 1,
                    timers_run(engine, clock_now()));
        progress_run(engine);
        poll_served(engine);
    }
    close_fds(engine);
    engine->references--;
    engine_unlock(engine);
    return NULL;
}

int progress_start(carpool_engine *engine) {
    int status = poller_open(&engine->poller);
    if (status == 0)
        status = muting_start(engine);
    if (status == 0)
        status = watch_listeners(engine, EPOLL_CTL_ADD)
                     ? thread_start_service(&engine->progress, "carpool-engine", serve, engine)
                     : fail_errno("cannot watch sockets");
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
