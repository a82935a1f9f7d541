#include "base/thread.h"

#include "base/error.h"
#include "base/util.h"
#include "base/wait.h"

#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static int start(pthread_t *thread, const pthread_attr_t *attributes, const char *name,
                 void *(*run)(void *), void *context) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int result = pthread_create(thread, attributes, run, context);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (result) {
        errno = result;
        return fail_errno("cannot start a thread");
    }
    pthread_setname_np(*thread, name);
    return 0;
}

int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *context) {
    return start(thread, NULL, name, run, context);
}

#define ROOM_FOR_VARIABLES 4096

/* On the creator's stack, until `settled` is posted. */
typedef struct service_start {
    void *(*run)(void *);
    void *context;
    sem_t settled;
    bool has_memory;
} service_start;

/* libcarpool's, and those of the library that has this copy of the floor. */
static void use_own_variables(void) {
    static _Thread_local volatile char own;
    (void)own;
    carpool_private_thread();
}

static void *settle_and_run(void *given) {
    service_start *shared = given;
    void *(*run)(void *) = shared->run;
    void *context = shared->context, *volatile room = malloc(ROOM_FOR_VARIABLES);
    bool has_memory = shared->has_memory = room;
    free(room);
    if (has_memory)
        use_own_variables();
    sem_post(&shared->settled);
    return has_memory ? run(context) : NULL;
}

int thread_start_service(pthread_t *thread, const char *name, void *(*run)(void *), void *context) {
    use_own_variables(); /* a library's first use takes the loader's lock, which we may hold */
    service_start shared = {.run = run, .context = context};
    sem_init(&shared.settled, 0, 0);
    int cancels = 0; /* which would take `shared` from under the thread */
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancels);
    int status = thread_start(thread, name, settle_and_run, &shared);
    while (status == 0 && sem_wait(&shared.settled) != 0)
        continue;
    sem_destroy(&shared.settled);
    pthread_setcancelstate(cancels, NULL);
    if (status != 0 || shared.has_memory)
        return status;
    pthread_join(*thread, NULL);
    return fail_no_memory();
}

unsigned thread_default_count(void) {
    cpu_set_t allowed;
    long count = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                     ? CPU_COUNT(&allowed)
                     : sysconf(_SC_NPROCESSORS_ONLN);
    return (unsigned)MAX(MIN(count, 8), 1);
}

/* The atomics are relaxed: they only hand out work, and joining the threads publishes it. */
typedef struct loop {
    size_t count;
    int (*step)(void *, size_t);
    void *context;
    _Atomic size_t next;
    _Atomic int status;
    saved_error error;
} loop;

static void note_failure(loop *loop, int status) {
    int none = 0;
    if (status < 0 && atomic_compare_exchange_strong_explicit(
                          &loop->status, &none, status, memory_order_relaxed, memory_order_relaxed))
        error_save(&loop->error);
}

static bool take_step(loop *loop) {
    size_t index = atomic_fetch_add_explicit(&loop->next, 1, memory_order_relaxed);
    if (index >= loop->count || atomic_load_explicit(&loop->status, memory_order_relaxed))
        return false;
    note_failure(loop, loop->step(loop->context, index));
    return true;
}

static void *help(void *loop) {
    while (take_step(loop))
        continue;
    return NULL;
}

/* A new thread may queue behind its creator for milliseconds, so these keep off that processor. */
static size_t start_helpers(loop *loop, pthread_t *helpers) {
    size_t started = 0, wanted = loop->count > 1 ? MIN(thread_default_count(), loop->count) - 1 : 0;
    cpu_set_t others;
    pthread_attr_t elsewhere;
    if (!wanted || pthread_attr_init(&elsewhere))
        return 0;
    int own = sched_getcpu();
    if (own >= 0 && sched_getaffinity(0, sizeof others, &others) == 0) {
        CPU_CLR(own, &others);
        pthread_attr_setaffinity_np(&elsewhere, sizeof others, &others);
    }
    while (started < wanted &&
           start(&helpers[started], &elsewhere, "carpool-fill", help, loop) == 0)
        started++;
    pthread_attr_destroy(&elsewhere);
    return started;
}

int parallel_for(size_t count, int (*step)(void *, size_t), void (*report)(void *), void *context) {
    loop loop = {.count = count, .step = step, .context = context};
    pthread_t helpers[MAX_THREADS];
    size_t started = start_helpers(&loop, helpers);
    instant checked = clock_now();
    while (take_step(&loop)) {
        if (report)
            report(context);
        if (clock_now() - checked > 50 * MILLISECOND) {
            note_failure(&loop, wait_check_interrupt());
            checked = clock_now();
        }
    }
    while (started)
        pthread_join(helpers[--started], NULL);
    int status = atomic_load_explicit(&loop.status, memory_order_relaxed);
    if (status < 0)
        error_restore(&loop.error);
    return status;
}
