/* Creating an engine, and shutting it down. */
#include "base/error.h"
#include "base/file.h"
#include "base/fork.h"
#include "base/settings.h"
#include "transfer/handshake.h"
#include "transfer/link/progress.h"
#include "transfer/register.h"
#include "transfer/request/notification.h"

#include <stdlib.h>
#include <sys/eventfd.h>

#define DEFAULT_PEER_TIMEOUT 10.0
#define LEAST_PEER_TIMEOUT 0.1
#define TIDYING_THREADS 16

int carpool_engine_fd(carpool_engine *engine, int *fd) {
    int status = engine_check_process(engine);
    if (status < 0)
        return status;
    engine_lock(engine);
    int own = atomic_load_explicit(&engine->event_fd, memory_order_relaxed);
    if (own < 0) {
        own = fd_keep_from_children(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
        status = own < 0 ? fail_errno("cannot make an fd") : 0;
        atomic_store_explicit(&engine->event_fd, own, memory_order_relaxed);
        engine_announce(engine, notifications_are_waiting(engine));
    }
    if (status == 0)
        *fd = own;
    engine_unlock(engine);
    return status;
}

static int start_listening(carpool_engine *engine, const carpool_engine_options *options) {
    if (options->advertise && !options->listen)
        return fail(EINVAL, "an address to advertise needs one to listen on");
    engine_local_address(engine->incarnation, engine->address);
    int fd = unix_listen(engine->address, SOCK_STREAM);
    engine->listeners[0] = MAX(fd, -1);
    if (fd < 0 || !options->listen)
        return MIN(fd, 0);
    fd = tcp_listen(options->listen);
    engine->listeners[1] = MAX(fd, -1);
    return fd < 0 ? fd : tcp_public_address(fd, options->advertise, engine->address);
}

static int set_up_encryption(carpool_engine *engine, bool is_asked_for) {
    engine->encrypts = is_asked_for;
    int status = settings_encrypt(&engine->encrypts);
    if (status < 0 || !engine->encrypts)
        return status;
    secret_derive(engine->key, "TLS between engines", NULL, engine->tls_key);
    return transport_check(engine, engine->forced) ?: connections_prepare_tls();
}

static int set_up(carpool_engine *engine, const carpool_engine_options *options,
                  const uint8_t *key) {
    if (options->threads > MAX_THREADS)
        return fail(EINVAL, "it can have at most %d threads", MAX_THREADS);
    engine->thread_limit = options->threads ? options->threads : thread_default_count();
    double timeout = options->peer_timeout != 0 ? options->peer_timeout : DEFAULT_PEER_TIMEOUT;
    if (!(timeout < 0 || timeout >= LEAST_PEER_TIMEOUT))
        return fail(EINVAL, "the peer timeout is at least %g s", LEAST_PEER_TIMEOUT);
    engine->peer_timeout = deadline_after(timeout) == NEVER ? NEVER : (instant)(timeout * SECOND);
    int status = transport_find(setting_get(SETTING_TRANSPORT), &engine->forced);
    if (status < 0)
        return fail_while(status, "CARPOOL_TRANSPORT");
    status = secret_load(key, engine->key);
    if (status == 0)
        status = set_up_encryption(engine, options->encrypt);
    if (status == 0)
        status = random_fill(&engine->incarnation, sizeof engine->incarnation);
    if (status == 0)
        status = start_listening(engine, options);
    return status < 0 ? status : progress_start(engine);
}

int carpool_engine_create(const carpool_engine_options *options, carpool_engine **created) {
    return carpool_private_engine_create(options, NULL, created);
}

int carpool_private_engine_create(const carpool_engine_options *given, const uint8_t *key,
                                  carpool_engine **created) {
    carpool_engine_options options;
    int status = options_read(&options, sizeof options, given);
    if (status < 0)
        return status;
    const service_set *services = services_list();
    carpool_engine *engine = calloc(1, sizeof *engine + services->sizes[OF_ENGINE]);
    if (!engine)
        return fail_no_memory();
    *engine = (carpool_engine){.generation = fork_generation,
                               .lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
                               .references = 1,
                               .poller = {.epoll_fd = -1, .wake_fd = -1},
                               .event_fd = -1,
                               .mute_fd = -1,
                               .services = services,
                               .listeners = {-1, -1},
                               .accepted = {.total = 1 << 17, .little = 16},
                               .buffers = {.total = 2 * GIB, .little = 8 * MIB}};
    TAILQ_INIT(&engine->parked);
    STAILQ_INIT(&engine->quick_tasks);
    STAILQ_INIT(&engine->slow_tasks);
    task_pool_set_up(&engine->tidying, engine, "carpool-tidy", TIDYING_THREADS);
    CALL_EACH(services->all, start, engine);
    engine_lock(engine);
    status = set_up(engine, &options, key);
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
    CALL_EACH(engine->services->all, stop, engine);
    engine_announce(engine, true);
    poller_wake(&engine->poller);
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

/* No peer can make these last, so there is no deadline. */
static void await_tasks(carpool_engine *engine) {
    wait_defer_interrupts(true);
    for (unsigned round = 0; engine->unfinished_tasks;)
        engine_backoff(engine, &round, NEVER);
    wait_defer_interrupts(false);
}

static void join(carpool_engine *engine, pthread_t thread) {
    engine_release(engine);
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
    while (engine->thread_count)
        join(engine, engine->threads[--engine->thread_count]);
    await_tasks(engine);
    int status = await_links(engine, deadline);
    if (status == 0 && engine->progress_joinable) {
        engine->progress_joinable = false;
        poller_wake(&engine->poller);
        join(engine, engine->progress);
    }
    await_tasks(engine);
    engine_release(engine);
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
