/* An engine, and the one lock that guards it and everything in it.
 *
 * Nothing blocks under the lock, except for this process's own copies to leave a gate. Bytes are
 * copied outside it, between gate_enter() and gate_leave(). Work that could re-enter a list being
 * walked (sending, ending a link, dropping a request's references) is only noted, and is done by
 * engine_unlock(). Unless they say otherwise, functions in this folder need the lock. */
#pragma once

#include "base/socket.h"
#include "base/thread.h"
#include "base/util.h"
#include "protocol/gate.h"
#include "protocol/peer_protocol.h"

#include <carpool.h>

#define CLOSE_TIMEOUT 5.0

typedef TAILQ_HEAD(request_queue, carpool_request) request_queue;

/* What an epoll event stands for. */
typedef struct watch {
    int fd;
    carpool_peer *peer; /* NULL: a listener */
} watch;

struct carpool_engine {
    /* These never change. */
    unsigned generation; /* see fork_generation */
    uint64_t incarnation;
    char address[ADDRESS_CAPACITY];
    uint8_t key[PROOF_SIZE];
    unsigned thread_limit;
    const struct transport *forced; /* by CARPOOL_TRANSPORT */

    pthread_mutex_t lock;
    unsigned references; /* the handle, and each thread, peer, region and request */
    bool closed;
    uint64_t probe; /* see grant_offer */

    int epoll_fd;
    int wake_fd;
    watch listeners[2];   /* Unix, TCP */
    instant accept_after; /* if not 0, the listeners are out of the epoll set until then */
    unsigned strangers;   /* links in their handshake */
    bool progress_joinable;
    pthread_t progress;
    pid_t progress_id; /* see grant_offer */

    request_queue work; /* requests with chunks for the workers */
    bell work_bell;
    unsigned worker_count;
    pthread_t workers[MAX_THREADS];

    LIST_HEAD(, carpool_peer) peers; /* those with a socket, newest first */
    LIST_HEAD(, carpool_region) regions;
    void *regions_by_name;
    LIST_HEAD(, carpool_request) requests; /* those that have not ended */

    STAILQ_HEAD(, notification) notifications;
    bell notification_bell;

    /* For engine_unlock(). Each entry has a reference. */
    SLIST_HEAD(, carpool_peer) peers_to_serve;
    SLIST_HEAD(, carpool_request) requests_ended;
    SLIST_HEAD(, carpool_region) regions_retired;
};

void engine_lock(carpool_engine *engine);

/* Frees the engine if nothing refers to it any more. Leaves the thread's error message alone. */
void engine_unlock(carpool_engine *engine);

/* These two need no lock. In a forked child the engine is the parent's, and so is its lock. */
bool engine_is_inherited(const carpool_engine *engine);
int engine_check_process(const carpool_engine *engine);

int engine_check_open(const carpool_engine *engine);

/* These release the lock while they wait. See bell_wait() and wait_backoff(). */
int engine_wait(carpool_engine *engine, bell *bell, instant deadline);
int engine_backoff(carpool_engine *engine, unsigned *round, instant deadline);

/* Closes a gate that only this process's threads enter, and waits until they have left. */
void gate_close_and_drain(gate *gate, uint32_t reason);

/* The name of an engine's Unix socket. Needs no lock. */
void engine_local_address(uint64_t incarnation, char address[ADDRESS_CAPACITY]);

/* Derives the key from the shared secret. Needs no lock. */
int secret_load(uint8_t key[PROOF_SIZE]);

/* The thread that serves the sockets. It ends once the engine is closed and has no links. */
int progress_start(carpool_engine *engine);
void progress_wake(carpool_engine *engine);

/* Serves the sockets that are ready now. Any thread may. */
void progress_run(carpool_engine *engine);

/* Adds, changes or removes an entry of the epoll set. */
bool progress_watch(carpool_engine *engine, int operation, watch *watch, uint32_t events);
void progress_stop_listening(carpool_engine *engine);
