/* The thread that runs UCX, and each link's session. */
#include "base/log.h"
#include "base/text.h"
#include "transfer/transports/ucx/ucx.h"

#include <stdlib.h>
#include <sys/epoll.h>

#define PAUSE (100 * MILLISECOND)
#define LINKS_PER_ROUND 16

int ucx_open_session(carpool_peer *peer) {
    if (ucx_link_of(peer)->session)
        return 0;
    budget *sessions = &ucx_engine_of(peer->engine)->sessions;
    if (!budget_admits(sessions, 0, 1))
        return fail(ENOTSUP, "%d connections use UCX already", (int)sessions->total);
    ucx_session *fresh = calloc(1, sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    fresh->peer = peer;
    STAILQ_INIT(&fresh->flights);
    engine_release(peer->engine);
    int status = ucx_load(ucx_is_asked_for(peer), &fresh->plugin, &fresh->context);
    const char *problem = status == 0 ? fresh->plugin->open(fresh->context, &fresh->worker,
                                                            &fresh->address, &fresh->fd)
                                      : NULL;
    engine_lock(peer->engine);
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = peer};
    if (problem)
        status = fail(ENOTSUP, "UCX cannot make a worker: %s", problem);
    if (status == 0 && peer->end_reason)
        status = fail(ECONNRESET, "%s", peer->end_reason);
    if (status == 0 &&
        epoll_ctl(ucx_engine_of(peer->engine)->poller.epoll_fd, EPOLL_CTL_ADD, fresh->fd, &event))
        status = fail_errno("cannot watch UCX");
    if (status == 0) {
        ucx_link_of(peer)->session = fresh;
        peer->ungated_by = "UCX";
        sessions->used++;
        return 0;
    }
    engine_release(peer->engine);
    if (fresh->worker)
        fresh->plugin->close(fresh->worker);
    free(fresh);
    engine_lock(peer->engine);
    return status;
}

/* The flights keep their requests from ending, and the link its grants, until the worker has gone.
 */
static void close_session(task *task) {
    ucx_session *session = CONTAINER_OF(task, ucx_session, closing);
    carpool_peer *peer = session->peer;
    engine_step_out(peer->engine);
    ucx_drain_flights(session);
    session->plugin->close(session->worker);
    window_close(session);
    engine_lock(peer->engine);
    peer->ungated_by = NULL;
    ucx_engine_of(peer->engine)->sessions.used--;
    link_finish_stopping(peer);
    ucx_drop_flights(session);
    free(session);
}

void ucx_step_out(ucx_session *session) {
    session->is_kept = true;
    engine_release(session->peer->engine);
}

/* A session whose link has ended stays until the lock is next released. */
void ucx_step_in(ucx_session *session) {
    carpool_peer *peer = session->peer;
    engine_lock(peer->engine);
    session->is_kept = false;
    if (!ucx_link_of(peer)->session)
        engine_defer_slow(peer->engine, &session->closing, close_session);
}

const char *ucx_connect(ucx_session *session, const char *body, size_t address_size,
                        ucx_key **key) {
    ucx_step_out(session);
    const char *problem = session->plugin->unpack(session->worker, body, body + address_size, key);
    ucx_step_in(session);
    session->has_unpacked = !problem;
    return problem;
}

void ucx_end(carpool_peer *peer) {
    ucx_session *session = ucx_link_of(peer)->session;
    if (!session)
        return;
    ucx_link_of(peer)->session = NULL;
    epoll_ctl(ucx_engine_of(peer->engine)->poller.epoll_fd, EPOLL_CTL_DEL, session->fd, NULL);
    link_begin_stopping(peer);
    if (!session->is_kept)
        engine_defer_slow(peer->engine, &session->closing, close_session);
}

typedef struct exposing {
    const ucx_session session;
    const carpool_region *region;
    ucx_exposure *exposure;
    bool needs_rdma;
} exposing;

static int expose_now(void *context) {
    const exposing *job = context;
    const carpool_region *region = job->region;
    const ucx_plugin *plugin = job->session.plugin;
    const char *kind = region->card ? region->card->kind->name : "host";
    if (region->pin.pages.bits)
        return fail(ENOTSUP, "an elastic buffer's pages come and go");
    if (region->card && !plugin->reaches(job->session.context, kind))
        return fail(ENOTSUP, "its UCX has no support for %s", kind);
    if (region->card && job->needs_rdma && !ucx_finds_direct_rdma(kind))
        return fail(ENOTSUP, "its network cards cannot reach %s; load nvidia-peermem", kind);
    const char *problem = plugin->expose(job->session.context, kind, region->address, region->size,
                                         !region->read_only, region->peers_write,
                                         &job->exposure->memory, &job->exposure->key);
    return problem ? fail(ENOTSUP, "UCX cannot register the region: %s", problem) : 0;
}

const ucx_exposure *ucx_expose(carpool_peer *peer, carpool_region *region) {
    ucx_exposure **place = &exposures_of(region)[ucx_is_asked_for(peer)];
    if (*place)
        return *place;
    exposing job = {*ucx_link_of(peer)->session, region, calloc(1, sizeof(ucx_exposure)),
                    !ucx_is_asked_for(peer)};
    if (!job.exposure)
        return NULL;
    job.exposure->plugin = job.session.plugin;
    region->ungated++;
    engine_release(peer->engine);
    if (reach_visit(region->card, expose_now, &job) < 0) {
        text_copy(job.exposure->problem, sizeof job.exposure->problem, carpool_error());
        LOG(WARNING, TRANSFER, "the region \"%s\" is staged for UCX: %s", region->name,
            job.exposure->problem);
    }
    engine_lock(peer->engine);
    *place = job.exposure;
    region->ungated--;
    region_retire_if_unused(region);
    return job.exposure;
}

static int conceal_now(void *context) {
    ucx_exposure *exposure = context;
    exposure->plugin->conceal(exposure->memory);
    return 0;
}

void ucx_conceal(carpool_region *region) {
    for (size_t i = 0; i < 2; i++) {
        ucx_exposure *exposure = exposures_of(region)[i];
        exposures_of(region)[i] = NULL;
        if (exposure && exposure->memory) {
            engine_step_out(region->engine);
            reach_visit(region->card, conceal_now, exposure);
            engine_lock(region->engine);
        }
        free(exposure);
    }
}

/* Gives whether it has just ended. */
static bool follow_first_write(ucx_session *session, const char *failure) {
    if (!session->first_write || (!failure && !session->plugin->finish(session->first_write)))
        return false;
    session->first_write = NULL;
    session->connected = !failure;
    session->unreachable = failure;
    return true;
}

/* Gives whether the link should be served again. Sets `busy` if this time it found work. */
static bool serve(carpool_peer *peer, bool *busy) {
    if (ucx_link_of(peer)->has_keys && !peer->end_reason) {
        ucx_link_of(peer)->has_keys = false;
        ucx_link_of(peer)->has_keys |= ucx_serve_key(peer);
    }
    /* After a pause the peer may have given up, and UCX 1.13 aborts if it cannot answer a write. */
    if (ucx_link_of(peer)->session && clock_now() - ucx_link_of(peer)->session->busy_at > PAUSE)
        link_read_all(peer);
    if (peer->end_reason || !ucx_link_of(peer)->session)
        return ucx_link_of(peer)->has_keys && !peer->end_reason;
    const char *failure = NULL;
    *busy =
        ucx_link_of(peer)->session->plugin->progress(ucx_link_of(peer)->session->worker, &failure);
    ucx_link_of(peer)->has_keys |= follow_first_write(ucx_link_of(peer)->session, failure);
    if (failure && ucx_link_of(peer)->session->connected) {
        link_give_up(peer, "it has closed the connection or died, or UCX cannot reach it");
        return false;
    }
    *busy |= window_serve(ucx_link_of(peer)->session);
    *busy |= ucx_serve_flights(peer);
    ucx_session *session = ucx_link_of(peer)->session;
    if (!session)
        return false;
    instant now = clock_now();
    session->busy_at = *busy ? now : session->busy_at;
    return ucx_link_of(peer)->has_keys || now - session->busy_at < POLL_TIME ||
           !session->plugin->arm(session->worker);
}

/* A link may have gone since its event was read, so it is looked for among those that are left. */
static void take_events(carpool_engine *engine, ucx_engine *own) {
    struct epoll_event events[16];
    int count = poller_wait(engine, &own->poller, events, COUNT_OF(events),
                            TAILQ_EMPTY(&own->ready) ? NEVER : 0);
    carpool_peer *each = NULL;
    for (int i = 0; i < count; i++)
        LIST_FOREACH(each, &engine->peers, link)
            if (each == events[i].data.ptr && ucx_link_of(each)->session)
                ucx_schedule(each);
}

static void run(void *context) {
    carpool_engine *engine = context;
    ucx_engine *own = ucx_engine_of(engine);
    for (unsigned round = 0; !engine->closed || !TAILQ_EMPTY(&own->ready); round++) {
        if (TAILQ_EMPTY(&own->ready) || round % LINKS_PER_ROUND == 0)
            take_events(engine, own);
        ucx_link *first = TAILQ_FIRST(&own->ready);
        if (!first)
            continue;
        carpool_peer *peer = first->peer;
        TAILQ_REMOVE(&own->ready, first, link);
        ucx_link_of(peer)->ready = false;
        bool busy = false;
        if (serve(peer, &busy))
            ucx_schedule(peer);
        link_drop_reference(peer);
        if (busy)
            engine_offer_lock(engine);
        else
            engine_pause(engine);
    }
    poller_close(&own->poller);
}

static bool start_thread(carpool_engine *engine) {
    ucx_engine *own = ucx_engine_of(engine);
    own->has_thread = poller_open(&own->poller) == 0 &&
                      engine_spawn(engine, "carpool-ucx", true, run, engine) == 0;
    if (!own->has_thread)
        poller_close(&own->poller);
    return own->has_thread;
}

void ucx_schedule(carpool_peer *peer) {
    ucx_engine *own = ucx_engine_of(peer->engine);
    ucx_link *link = ucx_link_of(peer);
    if (link->ready || peer->end_reason)
        return;
    if (!own->has_thread && !start_thread(peer->engine)) {
        link_abandon(peer, "this process cannot start a thread");
        return;
    }
    link->ready = true;
    peer->references++;
    TAILQ_INSERT_TAIL(&own->ready, link, link);
    poller_wake(&own->poller);
}
