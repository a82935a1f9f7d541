#include "transfer/engine.h"

#include "base/error.h"
#include "base/file.h"
#include "base/fork.h"
#include "base/settings.h"
#include "base/text.h"
#include "transfer/notification.h"
#include "transfer/request.h"

#include <inttypes.h>
#include <sodium.h>
#include <stdlib.h>

void engine_lock(carpool_engine *engine) {
    pthread_mutex_lock(&engine->lock);
}

static bool do_noted_work(carpool_engine *engine) {
    carpool_request *request = SLIST_FIRST(&engine->requests_ended);
    carpool_peer *peer = SLIST_FIRST(&engine->peers_to_serve);
    carpool_region *region = SLIST_FIRST(&engine->regions_retired);
    if (request) {
        SLIST_REMOVE_HEAD(&engine->requests_ended, ended_link);
        request_let_go(request);
    } else if (peer) {
        SLIST_REMOVE_HEAD(&engine->peers_to_serve, serve_link);
        link_serve(peer);
    } else if (region) {
        SLIST_REMOVE_HEAD(&engine->regions_retired, retired_link);
        pthread_mutex_unlock(&engine->lock);
        pin_release(&region->pin); /* may unmap, and talk to the daemon */
        pthread_mutex_lock(&engine->lock);
        region_drop(region);
    }
    return request || peer || region;
}

/* Gives whether anything refers to the engine. */
static bool release_lock(carpool_engine *engine) {
    while (do_noted_work(engine))
        continue;
    bool used = engine->references != 0;
    pthread_mutex_unlock(&engine->lock);
    return used;
}

void engine_unlock(carpool_engine *engine) {
    if (release_lock(engine))
        return;
    pthread_mutex_destroy(&engine->lock);
    sodium_memzero(engine->key, sizeof engine->key);
    free(engine);
}

bool engine_is_inherited(const carpool_engine *engine) {
    return engine->generation != fork_generation;
}

int engine_check_process(const carpool_engine *engine) {
    return engine_is_inherited(engine)
               ? fail(EINVAL, "the engine stayed with this process's parent; create a new one")
               : 0;
}

int engine_check_open(const carpool_engine *engine) {
    return engine->closed ? fail(EINVAL, "the engine is closed") : 0;
}

int engine_wait(carpool_engine *engine, bell *bell, instant deadline) {
    if (clock_now() >= deadline)
        return -ETIMEDOUT; /* even if the bell never stops ringing */
    uint32_t seen = bell_read(bell);
    release_lock(engine);
    int status = bell_wait(bell, seen, deadline);
    engine_lock(engine);
    return status;
}

int engine_backoff(carpool_engine *engine, unsigned *round, instant deadline) {
    release_lock(engine);
    int status = wait_backoff(round, deadline);
    engine_lock(engine);
    return status;
}

void gate_close_and_drain(gate *gate, uint32_t reason) {
    gate_set_ticket(gate, reason);
    wait_defer_interrupts(true);
    for (unsigned round = 0; !gate_is_drained(gate);)
        wait_backoff(&round, NEVER);
    wait_defer_interrupts(false);
}

void engine_local_address(uint64_t incarnation, char address[ADDRESS_CAPACITY]) {
    text_format(address, ADDRESS_CAPACITY, "@carpool-%016" PRIx64, incarnation);
}

static int start_listening(carpool_engine *engine, const carpool_engine_options *options) {
    if (options->advertise && !options->listen)
        return fail(EINVAL, "an address to advertise needs one to listen on");
    engine_local_address(engine->incarnation, engine->address);
    int fd = unix_listen(engine->address, SOCK_STREAM);
    engine->listeners[0].fd = MAX(fd, -1);
    if (fd < 0 || !options->listen)
        return MIN(fd, 0);
    fd = tcp_listen(options->listen);
    engine->listeners[1].fd = MAX(fd, -1);
    return fd < 0 ? fd : tcp_public_address(fd, options->advertise, engine->address);
}

static int set_up(carpool_engine *engine, const carpool_engine_options *options) {
    if (options->threads > MAX_THREADS)
        return fail(EINVAL, "it can have at most %d threads", MAX_THREADS);
    engine->thread_limit = options->threads ? options->threads : thread_default_count();
    int status = transport_find(setting_get(SETTING_TRANSPORT), &engine->forced);
    if (status < 0)
        return fail_while(status, "CARPOOL_TRANSPORT");
    status = secret_load(engine->key);
    if (status == 0)
        status = random_fill(&engine->incarnation, sizeof engine->incarnation);
    if (status == 0)
        status = start_listening(engine, options);
    return status < 0 ? status : progress_start(engine);
}

int carpool_engine_create(const carpool_engine_options *given, carpool_engine **created) {
    carpool_engine_options options;
    int status = options_read(&options, sizeof options, given);
    if (status < 0)
        return status;
    carpool_engine *engine = malloc(sizeof *engine);
    if (!engine)
        return fail_no_memory();
    *engine = (carpool_engine){.generation = fork_generation,
                               .lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
                               .references = 1,
                               .epoll_fd = -1,
                               .wake_fd = -1,
                               .listeners = {{.fd = -1}, {.fd = -1}}};
    TAILQ_INIT(&engine->work);
    STAILQ_INIT(&engine->notifications);
    engine_lock(engine);
    status = set_up(engine, &options);
    if (status < 0) {
        progress_stop_listening(engine);
        engine->references--;
    } else {
        *created = engine;
    }
    engine_unlock(engine);
    return status < 0 ? fail_while(status, "cannot create an engine") : 0;
}

const char *carpool_engine_address(const carpool_engine *engine) {
    return engine->address;
}

static void stop_everything(carpool_engine *engine) {
    engine->closed = true;
    progress_stop_listening(engine);
    carpool_request *request = NULL, *next_request = NULL;
    LIST_FOREACH_SAFE(request, &engine->requests, link, next_request)
        request_fail(request, ECANCELED, "the engine was closed");
    carpool_peer *peer = NULL, *next_peer = NULL;
    LIST_FOREACH_SAFE(peer, &engine->peers, link, next_peer)
        link_end(peer, "the engine was closed");
    carpool_region *region = NULL, *next_region = NULL;
    LIST_FOREACH_SAFE(region, &engine->regions, link, next_region)
        region_withdraw(region);
    notifications_discard(engine);
    bell_ring(&engine->work_bell);
    progress_wake(engine);
}

/* A link outlives its end only while its peer is stopped in the middle of a copy. */
static int await_links(carpool_engine *engine, instant deadline) {
    for (unsigned round = 0;;) {
        carpool_peer *peer = NULL, *next = NULL;
        LIST_FOREACH_SAFE(peer, &engine->peers, link, next)
            link_close_if_drained(peer);
        if (LIST_EMPTY(&engine->peers))
            return 0;
        if (clock_now() >= deadline)
            return fail_mid_copy(LIST_FIRST(&engine->peers));
        if (engine_backoff(engine, &round, deadline) == -EINTR)
            return -EINTR;
    }
}

static void join(carpool_engine *engine, pthread_t thread) {
    release_lock(engine);
    pthread_join(thread, NULL);
    engine_lock(engine);
}

int carpool_engine_shutdown(carpool_engine *engine, double timeout) {
    if (engine_is_inherited(engine))
        return 0;
    instant deadline = deadline_after(timeout);
    engine_lock(engine);
    if (!engine->closed)
        stop_everything(engine);
    while (engine->worker_count)
        join(engine, engine->workers[--engine->worker_count]);
    int status = await_links(engine, deadline);
    if (status == 0 && engine->progress_joinable) {
        engine->progress_joinable = false;
        progress_wake(engine);
        join(engine, engine->progress);
    }
    release_lock(engine);
    return status < 0 ? fail_while(status, "cannot close the engine") : 0;
}

int carpool_engine_close(carpool_engine *engine) {
    if (!engine || engine_is_inherited(engine))
        return 0;
    int status = carpool_engine_shutdown(engine, CLOSE_TIMEOUT);
    engine_lock(engine);
    if (engine->progress_joinable) /* it frees the rest when the last peer lets go */
        pthread_detach(engine->progress);
    engine->references--;
    engine_unlock(engine);
    return status;
}
