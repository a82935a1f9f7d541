/* The engine's lock, the tasks that are run on leaving it, and threads that run under it. */
#include "base/error.h"
#include "base/fork.h"
#include "transfer/engine/engine.h"

#include <sched.h>
#include <sodium.h>
#include <stdlib.h>

#define POLLS_PER_YIELD 48
#define CROWDED_YIELD (3 * MICROSECOND)
#define MOST_YIELDS 64

static _Thread_local bool serves_all_links;

void engine_lock(carpool_engine *engine) {
    if (pthread_mutex_trylock(&engine->lock) == 0)
        return;
    atomic_fetch_add_explicit(&engine->contenders, 1, memory_order_relaxed);
    pthread_mutex_lock(&engine->lock);
    atomic_fetch_sub_explicit(&engine->contenders, 1, memory_order_relaxed);
}

bool engine_lock_if_unwanted(carpool_engine *engine) {
    return !atomic_load_explicit(&engine->contenders, memory_order_relaxed) &&
           pthread_mutex_trylock(&engine->lock) == 0;
}

void engine_step_out(carpool_engine *engine) {
    pthread_mutex_unlock(&engine->lock);
}

bool engine_is_locked(carpool_engine *engine) {
    return pthread_mutex_trylock(&engine->lock) || pthread_mutex_unlock(&engine->lock);
}

void engine_serve_all_links(void) {
    serves_all_links = true;
}

void engine_defer(carpool_engine *engine, task *task, void (*run)(struct task *)) {
    task->run = run;
    STAILQ_INSERT_TAIL(&engine->quick_tasks, task, link);
}

void engine_defer_slow(carpool_engine *engine, task *task, void (*run)(struct task *)) {
    INVARIANT(engine_is_locked(engine));
    task->run = run;
    engine->unfinished_tasks++;
    STAILQ_INSERT_TAIL(&engine->slow_tasks, task, link);
}

static task *take_task(task_queue *queue) {
    task *first = STAILQ_FIRST(queue);
    if (first)
        STAILQ_REMOVE_HEAD(queue, link);
    return first;
}

static inline void do_quick_work(carpool_engine *engine) {
    for (task *task = NULL; (task = take_task(&engine->quick_tasks));)
        task->run(task);
}

/* All are taken at once, so that no other thread finds them while one steps out of the lock. */
__attribute__((noinline)) static void do_tasks(carpool_engine *engine) {
    task_queue own = STAILQ_HEAD_INITIALIZER(own);
    STAILQ_CONCAT(&own, &engine->slow_tasks);
    for (task *task = NULL; (task = take_task(&own));) {
        if (serves_all_links && task_pool_add(&engine->tidying, task))
            continue;
        task->run(task);
        do_quick_work(engine);
        STAILQ_CONCAT(&own, &engine->slow_tasks);
        engine->unfinished_tasks--;
    }
}

static void do_deferred_work(carpool_engine *engine) {
    do_quick_work(engine);
    if (!STAILQ_EMPTY(&engine->slow_tasks))
        do_tasks(engine);
}

void engine_release(carpool_engine *engine) {
    do_deferred_work(engine);
    engine_step_out(engine);
}

void engine_unlock(carpool_engine *engine) {
    do_deferred_work(engine);
    bool used = engine->references != 0;
    engine_step_out(engine);
    if (used)
        return;
    fd_close(&(int){atomic_load_explicit(&engine->event_fd, memory_order_relaxed)});
    pthread_mutex_destroy(&engine->lock);
    sodium_memzero(engine->key, sizeof engine->key);
    sodium_memzero(engine->tls_key, sizeof engine->tls_key);
    free(engine);
}

int engine_wait(carpool_engine *engine, bell *bell, instant deadline) {
    if (clock_now() >= deadline)
        return -ETIMEDOUT; /* even if the bell never stops ringing */
    uint32_t seen = bell_read(bell);
    engine_release(engine);
    int status = bell_wait(bell, seen, deadline);
    engine_lock(engine);
    return status;
}

int engine_backoff(carpool_engine *engine, unsigned *round, instant deadline) {
    engine_release(engine);
    int status = wait_backoff(round, deadline);
    engine_lock(engine);
    return status;
}

static void lock_after_contenders(carpool_engine *engine) {
    for (int i = 0;
         i < MOST_YIELDS && atomic_load_explicit(&engine->contenders, memory_order_relaxed); i++)
        sched_yield();
    engine_lock(engine);
}

void engine_offer_lock(carpool_engine *engine) {
    engine_release(engine);
    lock_after_contenders(engine);
}

/* A yield adds to latency, and is needed only if another thread wants this processor. That shows in
 * how long the last one took. */
bool engine_pause(carpool_engine *engine) {
    static _Thread_local unsigned polls_left;
    engine_release(engine);
    bool yields = polls_left-- == 0;
    if (yields)
        polls_left = wait_yield(clock_now()) > CROWDED_YIELD ? 0 : POLLS_PER_YIELD;
    lock_after_contenders(engine);
    return yields;
}

typedef struct thread_start_up {
    carpool_engine *engine;
    void (*run)(void *);
    void *context;
    bool joined;
} thread_start_up;

static void *run_thread(void *given) {
    thread_start_up start = *(struct thread_start_up *)given;
    free(given);
    serves_all_links = start.joined;
    engine_lock(start.engine);
    start.run(start.context);
    start.engine->references--;
    engine_unlock(start.engine);
    return NULL;
}

int engine_spawn(carpool_engine *engine, const char *name, bool joined, void (*run)(void *),
                 void *context) {
    thread_start_up *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    *fresh = (thread_start_up){engine, run, context, joined};
    pthread_t thread;
    int status = engine_check_open(engine);
    if (status == 0)
        status = (joined ? thread_start_service : thread_start)(&thread, name, run_thread, fresh);
    if (status != 0) {
        free(fresh);
        return status;
    }
    engine->references++;
    if (joined)
        engine->threads[engine->thread_count++] = thread;
    else
        pthread_detach(thread);
    return 0;
}

void task_pool_set_up(task_pool *pool, carpool_engine *engine, const char *name, unsigned limit) {
    *pool = (struct task_pool){.engine = engine, .name = name, .limit = limit};
    STAILQ_INIT(&pool->queue);
}

static void work_in_pool(void *context) {
    task_pool *pool = context;
    carpool_engine *engine = pool->engine;
    for (task *task = NULL; (task = take_task(&pool->queue));) {
        task->run(task);
        do_deferred_work(engine);
        engine->unfinished_tasks -= pool == &engine->tidying;
    }
    pool->threads--;
}

bool task_pool_add(task_pool *pool, task *task) {
    saved_error error;
    error_save(&error);
    if (pool->threads < pool->limit)
        pool->threads += engine_spawn(pool->engine, pool->name, false, work_in_pool, pool) == 0;
    error_restore(&error);
    if (pool->threads)
        STAILQ_INSERT_TAIL(&pool->queue, task, link);
    return pool->threads;
}

void engine_await_gate(carpool_engine *engine, const gate *gate) {
    engine_step_out(engine);
    wait_defer_interrupts(true);
    for (unsigned round = 0; !gate_is_drained(gate);)
        wait_backoff(&round, NEVER);
    wait_defer_interrupts(false);
    engine_lock(engine);
}
