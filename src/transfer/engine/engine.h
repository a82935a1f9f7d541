/* An engine, and the one lock that guards it and everything in it.
 *
 * Nothing under the lock waits for a peer, the daemon, a card, or a thread but for its start. Bytes
 * are copied outside it, but for single frames. Work that could re-enter a list being walked
 * (sending, ending a link, dropping a request's references) is deferred as a task, which
 * engine_unlock() runs. So is slow work, such as unmapping. Unless they say otherwise, functions in
 * src/transfer need the lock.
 */
#pragma once

#include "base/socket.h"
#include "base/thread.h"
#include "connection/connection.h"
#include "protocol/gate.h"
#include "transfer/engine/service.h"

#define CLOSE_TIMEOUT 5.0

/* How long a thread goes on polling after the last thing that it found. */
#define POLL_TIME (100 * MICROSECOND)

/* For what a link has just received, and what a frame has in memory ahead of its header. */
#define INBOX_SIZE TLS_MOST_AHEAD
#define FRAME_HEAD_ROOM 128

typedef TAILQ_HEAD(request_queue, carpool_request) request_queue;

typedef struct task {
    STAILQ_ENTRY(task) link;
    void (*run)(struct task *);
} task;

typedef STAILQ_HEAD(task_queue, task) task_queue;

/* Up to `limit` threads, which last only while the queue has tasks. */
typedef struct task_pool {
    carpool_engine *engine;
    const char *name;
    unsigned limit, threads;
    task_queue queue;
} task_pool;

/* An epoll set, and a way to wake the one thread that sleeps on it. */
typedef struct poller {
    int epoll_fd, wake_fd;
    bool sleeping;
} poller;

/* What an event of the engine's own epoll set points to. */
typedef struct watch {
    carpool_peer *peer; /* NULL: a listener, or the timer of muted links */
} watch;

/* It gives the time of its next run, or NEVER. */
typedef instant timer_handler(carpool_engine *engine, instant now);

typedef struct timer {
    SLIST_ENTRY(timer) link;
    timer_handler *run; /* NULL until it is first set */
    instant when;
} timer;

/* Something that an engine's links draw on together. docs/transports.md lists the figures. */
typedef struct budget {
    uint64_t used, total, little;
} budget;

/* Whether a link that has `own` may have `more`. The last quarter is kept for those that have
 * little, so greedy peers cannot starve the others. */
static inline bool budget_admits(const budget *budget, uint64_t own, uint64_t more) {
    return budget->used + more <= budget->total - (own < budget->little ? 0 : budget->total / 4);
}

struct carpool_engine {
    /* These never change. */
    unsigned generation; /* see fork_generation */
    uint64_t incarnation;
    char address[ADDRESS_CAPACITY];
    uint8_t key[PROOF_SIZE];
    bool encrypts;
    uint8_t tls_key[TLS_KEY_SIZE];
    unsigned thread_limit;
    instant peer_timeout;
    const service_set *services;
    const struct transport *forced; /* by CARPOOL_TRANSPORT */

    pthread_mutex_t lock;
    _Atomic unsigned contenders; /* threads that wait for the lock; relaxed advice */
    unsigned references;         /* the handle, and each thread, peer, region and request */
    bool closed;
    task_queue quick_tasks, slow_tasks;
    unsigned unfinished_tasks; /* of the slow ones */
    task_pool tidying;         /* for the slow tasks of threads that serve all links */
    SLIST_HEAD(, timer) timers;
    _Atomic int event_fd; /* for the program, or -1; relaxed, and set under the lock */
    bool event_pending;

    bool progress_joinable;
    pthread_t progress;
    pid_t progress_id;
    unsigned thread_count; /* of the others, which start when they are first needed */
    pthread_t threads[MAX_THREADS + MAX_DATA_CONNECTIONS + MAX_SERVICES];

    /* link/ */
    poller poller;
    int listeners[2]; /* Unix, TCP */
    watch listener_watches[2];
    instant accept_after; /* if not 0, the listeners are out of the epoll set until then */
    LIST_HEAD(, carpool_peer) peers; /* those with a socket, newest first */
    unsigned handshakes;             /* links that are not yet open */
    carpool_peer *served;            /* the link that the progress thread polls */
    LIST_HEAD(, carpool_peer) muted; /* see muting.h */
    unsigned muted_count;
    int mute_fd; /* a timer that pollers can put off without waking the progress thread */
    watch mute_watch;
    instant mute_review_at; /* or 0 */
    struct {                /* see driving.c */
        instant last;       /* when a waiter last took a round */
        unsigned rounds;
        bool is_in_round;
    } driving;
    budget accepted; /* links that peers have opened */
    budget buffers;  /* bytes, beyond what each link may have for itself */
    timer handshake_timer, heartbeat_timer, hang_up_timer;
    max_align_t inbox[(FRAME_HEAD_ROOM + INBOX_SIZE) / sizeof(max_align_t)]; /* see link/input.c */

    /* region/ and request/ */
    LIST_HEAD(, carpool_region) regions;
    void *regions_by_name;
    LIST_HEAD(, carpool_request) requests; /* those that have not ended */
    request_queue parked;                  /* those that wait for a region to wake */
    timer deadline_timer;

    max_align_t state[]; /* see STATE_OF() */
};

void engine_lock(carpool_engine *engine);

/* For a thread that polls. False if another has the lock, or waits for it. */
bool engine_lock_if_unwanted(carpool_engine *engine);

/* Frees the engine if nothing refers to it any more. Leaves the thread's error message alone. */
void engine_unlock(carpool_engine *engine);

/* The same, for a caller that has a reference. */
void engine_release(carpool_engine *engine);

/* By any thread. For invariants. */
bool engine_is_locked(carpool_engine *engine);

/* Unlocks without running the deferred tasks. For a slow task, which then locks again. */
void engine_step_out(carpool_engine *engine);

/* The caller runs the task when it next unlocks. A slow one may step out of the lock; a thread that
 * serves all links hands those to a pool. A task needs a reference to something in the engine. */
void engine_defer(carpool_engine *engine, task *task, void (*run)(struct task *));
void engine_defer_slow(carpool_engine *engine, task *task, void (*run)(struct task *));

/* Makes the calling thread one of those. */
void engine_serve_all_links(void);

void task_pool_set_up(task_pool *pool, carpool_engine *engine, const char *name, unsigned limit);

/* False if the pool has no thread and cannot start one. */
bool task_pool_add(task_pool *pool, task *task);

/* These release the lock while they wait. See bell_wait() and wait_backoff(). The last is for a
 * thread that polls, and lets others have the lock and the processor; it gives whether it has
 * yielded that. */
int engine_wait(carpool_engine *engine, bell *bell, instant deadline);
int engine_backoff(carpool_engine *engine, unsigned *round, instant deadline);
bool engine_pause(carpool_engine *engine);

/* For between polls that found work. It keeps the processor unless a thread waits for the lock: on
 * a busy machine, each yield would give another program a whole time slice. */
void engine_offer_lock(carpool_engine *engine);

/* Runs a function on a new thread, with the lock and a reference. Shutting down waits for it if it
 * is `joined`, as those that serve all links are; so then it must return once the engine is closed.
 */
int engine_spawn(carpool_engine *engine, const char *name, bool joined, void (*run)(void *),
                 void *context);

/* For a task: waits, without the lock, until this process's threads have left a closed gate. */
void engine_await_gate(carpool_engine *engine, const gate *gate);

/* These two need no lock. In a forked child the engine is the parent's, and so is its lock. */
bool engine_is_inherited(const carpool_engine *engine);
int engine_check_process(const carpool_engine *engine);

int engine_check_open(const carpool_engine *engine);

/* Makes the program's fd readable, or not. */
void engine_announce(carpool_engine *engine, bool pending);

struct epoll_event;

int poller_open(poller *poller);
void poller_close(poller *poller);
void poller_wake(poller *poller);

/* Releases the lock until there are events, a wake or the deadline, and gives the count. Events
 * whose data is 0 are wakes. */
int poller_wait(carpool_engine *engine, poller *poller, struct epoll_event *events, int capacity,
                instant deadline);

/* Has the progress thread run the handler no later than `when`. */
void timer_set(carpool_engine *engine, timer *timer, timer_handler *run, instant when);

/* Runs those that are due, and gives the time of the next. */
instant timers_run(carpool_engine *engine, instant now);
