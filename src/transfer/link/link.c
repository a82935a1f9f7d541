/* The life of a link, and the public face of a peer. */
#include "transfer/link/link.h"

#include "base/error.h"
#include "base/log.h"

#include <stdlib.h>
#include <sys/epoll.h>

void link_drop_reference(carpool_peer *peer) {
    if (--peer->references)
        return;
    peer->engine->references--;
    free(peer);
}

bool watch_change(carpool_engine *engine, int operation, int fd, watch *watch, uint32_t events) {
    struct epoll_event event = {.events = events, .data.ptr = watch};
    return fd < 0 || epoll_ctl(engine->poller.epoll_fd, operation, fd, &event) == 0;
}

/* Epoll would keep an fd that a child has inherited, and with it a pointer to the link. */
static void unwatch(carpool_peer *peer, int fd) {
    watch_change(peer->engine, EPOLL_CTL_DEL, fd, NULL, 0);
}

int link_create(carpool_engine *engine, connection connection, carpool_peer **created) {
    carpool_peer *peer = calloc(1, sizeof *peer + engine->services->sizes[OF_LINK]);
    if (!peer) {
        connection_close(&connection);
        return fail_no_memory();
    }
    *peer = (carpool_peer){.engine = engine,
                           .connection = connection,
                           .pidfd = -1,
                           .forced = engine->forced,
                           .references = 1,
                           .since = clock_now(),
                           .socket_watch = {peer},
                           .process_watch = {peer},
                           .idle_after = UINT64_MAX};
    STAILQ_INIT(&peer->output);
    int fd = connection.fd,
        status = connection.local ? unix_credentials(fd, &peer->credentials) : 0;
    if (connection.local && status == 0)
        peer->pidfd = unix_peer_pidfd(fd, peer->credentials.pid);
    if (status == 0 &&
        (!watch_change(engine, EPOLL_CTL_ADD, fd, &peer->socket_watch, EPOLLIN) ||
         !watch_change(engine, EPOLL_CTL_ADD, peer->pidfd, &peer->process_watch, EPOLLIN)))
        status = fail_errno("cannot watch a socket");
    if (status < 0) {
        unwatch(peer, fd);
        connection_close(&connection);
        fd_close(&peer->pidfd);
        free(peer);
        return status;
    }
    CALL_EACH(engine->services->all, open_link, peer);
    engine->references++;
    LIST_INSERT_HEAD(&engine->peers, peer, link);
    *created = peer;
    return 0;
}

void link_add_user(carpool_peer *peer) {
    peer->users++;
    peer->references++;
}

/* The accepting side can have a handle only from a notification. If there were any, it is the one
 * to close, once it knows that the other has none either. */
static void end_if_unused(carpool_peer *peer) {
    if (peer->users)
        return;
    if (peer->outgoing && peer->notifications_sent)
        link_send(peer, (frame_header){.kind = FRAME_IDLE, .value = peer->notifications_received},
                  NULL);
    else if (peer->outgoing || peer->idle_after == peer->notifications_sent)
        link_abandon(peer, "nobody used the connection any more");
}

void link_drop_user(carpool_peer *peer) {
    INVARIANT(peer->users && engine_is_locked(peer->engine));
    peer->users--;
    end_if_unused(peer);
    link_drop_reference(peer);
}

static bool on_idle(carpool_peer *peer, frame *frame) {
    if (peer->outgoing)
        return false;
    peer->idle_after = frame->header.value;
    end_if_unused(peer);
    return true;
}

service link_service = {.handlers[FRAME_IDLE] = on_idle};

static void serve(task *task) {
    carpool_peer *peer = CONTAINER_OF(task, carpool_peer, serving);
    if (!peer->end_reason)
        CALL_EACH(peer->engine->services->senders, progress, peer);
    if (peer->stage != LINK_ENDED)
        link_flush(peer);
    if (peer->end_reason)
        link_end(peer, peer->end_reason);
    peer->scheduled = false;
    link_drop_reference(peer);
}

void link_schedule(carpool_peer *peer) {
    if (peer->scheduled)
        return;
    peer->scheduled = true;
    peer->references++;
    engine_defer(peer->engine, &peer->serving, serve);
}

void link_abandon(carpool_peer *peer, const char *reason) {
    if (!peer->end_reason)
        peer->end_reason = reason;
    link_schedule(peer);
}

static void unlist(carpool_peer *peer) {
    unwatch(peer, peer->pidfd);
    fd_close(&peer->pidfd);
    INVARIANT(peer->engine->accepted.used >= peer->accepted);
    peer->engine->accepted.used -= peer->accepted;
    LIST_REMOVE(peer, link);
    link_schedule(peer); /* the caller may be walking a list */
    peer->references--;
    if (peer->engine->closed)
        poller_wake(&peer->engine->poller);
}

static void close_socket(carpool_peer *peer) {
    if (peer->connection.fd < 0)
        return;
    connection_shut(&peer->connection, SHUT_WR);
    unwatch(peer, peer->connection.fd);
    connection_close(&peer->connection);
    unlist(peer);
}

connection link_surrender(carpool_peer *peer) {
    connection given = connection_take(&peer->connection);
    unwatch(peer, given.fd);
    peer->engine->handshakes--;
    peer->stage = LINK_ENDED;
    peer->end_reason = "it has become a data connection";
    link_discard_output(peer);
    link_discard_input(peer);
    unlist(peer);
    return given;
}

/* Even a watch for no event slows the delivery of each packet, so that is removed. */
void link_watch(carpool_peer *peer) {
    uint32_t events = (peer->paused  ? EPOLLRDHUP
                       : peer->muted ? 0
                                     : EPOLLIN) |
                      (peer->watching_output ? EPOLLOUT : 0);
    if (peer->stage == LINK_ENDED)
        events = peer->stopping ? 0 : EPOLLRDHUP;
    int operation = !events ? EPOLL_CTL_DEL : peer->unwatched ? EPOLL_CTL_ADD : EPOLL_CTL_MOD;
    peer->unwatched = !events;
    if (!watch_change(peer->engine, operation, peer->connection.fd, &peer->socket_watch, events) &&
        events)
        link_abandon(peer, "this process cannot watch its socket");
}

void link_set_paused(carpool_peer *peer, bool paused) {
    peer->paused = paused;
    if (peer->stage != LINK_ENDED)
        link_watch(peer);
}

void link_take_the_rest(carpool_peer *peer) {
    peer->hung_up = true;
    link_set_paused(peer, false);
}

void link_set_muted(carpool_peer *peer, bool muted) {
    INVARIANT(!muted || peer->stage != LINK_ENDED); /* or the list would outlive it */
    if (peer->muted == muted)
        return;
    peer->muted = muted;
    peer->engine->muted_count += muted ? 1 : -1;
    if (muted)
        LIST_INSERT_HEAD(&peer->engine->muted, peer, muted_link);
    else
        LIST_REMOVE(peer, muted_link);
    link_watch(peer);
}

void link_unmute(carpool_peer *peer) {
    peer->polled_run = 0;
    link_set_muted(peer, false);
}

void links_unmute(carpool_engine *engine) {
    while (!LIST_EMPTY(&engine->muted))
        link_unmute(LIST_FIRST(&engine->muted));
}

static void release(carpool_peer *peer, bool gone) {
    bool released = !peer->stopping;
    for (const service *const *each = peer->engine->services->all; *each; each++)
        released &= !(*each)->release_link || (*each)->release_link(peer, gone);
    if (released)
        close_socket(peer);
}

void link_close_if_drained(carpool_peer *peer) {
    release(peer, false);
}

static void wind_up(carpool_peer *peer) {
    if (!peer->stopping)
        connection_shut(&peer->connection, SHUT_WR);
    link_watch(peer);
    link_close_if_drained(peer);
}

void link_begin_stopping(carpool_peer *peer) {
    peer->stopping++;
    peer->references++;
}

void link_finish_stopping(carpool_peer *peer) {
    if (--peer->stopping == 0 && peer->stage == LINK_ENDED)
        wind_up(peer);
    link_drop_reference(peer);
}

void link_end(carpool_peer *peer, const char *reason) {
    if (peer->stage == LINK_ENDED)
        return;
    link_abandon(peer, reason);
    LOG(INFO, TRANSFER, "the connection with %s has ended: %s",
        *peer->address ? peer->address : "a peer on this machine", peer->end_reason);
    peer->engine->handshakes -= peer->stage < LINK_OPEN;
    peer->stage = LINK_ENDED;
    link_unmute(peer);
    if (peer->engine->served == peer)
        peer->engine->served = NULL;
    CALL_EACH(peer->engine->services->all, end_link, peer);
    link_discard_output(peer);
    link_discard_input(peer);
    wind_up(peer);
}

void link_give_up(carpool_peer *peer, const char *reason) {
    if (peer->paused)
        link_take_the_rest(peer);
    link_read_all(peer);
    link_abandon(peer, reason);
}

void link_lose(carpool_peer *peer) {
    link_end(peer, "it has closed the connection or died");
    if (!peer->stopping) /* else the hang-up is seen again after that */
        release(peer, true);
}

int fail_mid_copy(const carpool_peer *peer) {
    if (peer->ungated_by)
        return fail(ETIMEDOUT,
                    "the peer %s does not answer, and may be in the middle of a copy by %s; keep "
                    "the memory until it does, or is disconnected",
                    peer->address, peer->ungated_by);
    return fail(ETIMEDOUT,
                "the peer %s (pid %d) is stopped in the middle of a copy; keep the memory until it "
                "goes on or dies",
                peer->address, peer->credentials.pid);
}

const char *carpool_peer_address(const carpool_peer *peer) {
    return peer->address;
}

uint64_t carpool_peer_incarnation(const carpool_peer *peer) {
    return peer->incarnation;
}

bool carpool_peer_is_encrypted(const carpool_peer *peer) {
    return peer->engine->encrypts && !peer->connection.local;
}

void carpool_peer_disconnect(carpool_peer *peer) {
    if (engine_is_inherited(peer->engine))
        return;
    engine_lock(peer->engine);
    link_end(peer, "this side disconnected");
    wait_defer_interrupts(true);
    for (unsigned round = 0; peer->stopping;) /* so nothing lands once this has returned */
        engine_backoff(peer->engine, &round, NEVER);
    wait_defer_interrupts(false);
    engine_unlock(peer->engine);
}

void carpool_peer_close(carpool_peer *peer) {
    if (!peer || engine_is_inherited(peer->engine))
        return;
    carpool_engine *engine = peer->engine;
    engine_lock(engine);
    link_drop_user(peer);
    engine_unlock(engine);
}
