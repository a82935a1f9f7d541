#include "shmem/job/job.h"

#include "base/file.h"
#include "base/fork.h"
#include "base/settings.h"
#include "base/thread.h"
#include "shmem/environment.h"
#include "shmem/world.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/timerfd.h>
#include <unistd.h>

#define HUB_PURPOSE "TLS between a PE and its hub"
#define ECHO_LIMIT (2 * SECOND)
#define FLUSH_LIMIT (500 * MILLISECOND)
#define FLUSH_DELAY (100 * MICROSECOND)

/* For the site's launcher to see the true failure first. */
#define PAUSE_BEFORE_EXIT (100 * MILLISECOND)

struct job job;

static connection to_hub = {.fd = -1};
static int listener = -1, timer = -1, hub_pe;
static pthread_t watcher;
static _Atomic bool watching; /* release and acquire, for `watcher` */
static _Atomic bool flush_planned;
static _Atomic uint64_t ender; /* the thread that is ending the process; relaxed */
static _Atomic int end_status; /* relaxed */
static _Atomic(carpool_word *) alarms[JOB_ALARMS]; /* release and acquire */
static bell flushed, echoed;

static int send_to_hub(hub_message message) {
    return connection_move_fully(&to_hub, true, &message, sizeof message, NEVER);
}

static void *flush(void *is_last) {
    fflush(stdout);
    if (is_last && !atomic_load_explicit(&end_status, memory_order_relaxed))
        launch_finish();
    fflush(NULL);
    bell_ring(&flushed);
    return NULL;
}

/* Another thread may hold a stream's lock for ever, such as by reading it. */
static void flush_for_a_while(bool is_last) {
    pthread_t thread;
    uint32_t seen = bell_read(&flushed);
    if (thread_start(&thread, "carpool-flush", flush, is_last ? &flushed : NULL) == 0 &&
        !pthread_detach(thread))
        bell_wait(&flushed, seen, clock_now() + FLUSH_LIMIT);
}

void job_set_alarm(int which, carpool_word *word) { // NOLINT(readability-non-const-parameter)
    atomic_store_explicit(&alarms[which], word, memory_order_release);
}

/* A forked child has no size, and lacks those words. */
static void raise_alarms(void) {
    for (int which = 0; which < JOB_ALARMS && world.size; which++) {
        carpool_word *word = atomic_load_explicit(&alarms[which], memory_order_acquire);
        if (word)
            __atomic_store_n(word, true, __ATOMIC_RELAXED);
    }
}

/* False if another thread has begun to end the process. */
static bool claim_ending(int status) {
    uint64_t nobody = 0, me = carpool_private_thread()->id;
    if (atomic_compare_exchange_strong_explicit(&ender, &nobody, me, memory_order_relaxed,
                                                memory_order_relaxed)) {
        atomic_store_explicit(&end_status, status, memory_order_relaxed);
        raise_alarms();
    }
    return !nobody || nobody == me;
}

static void obey(const hub_message *end) {
    if (!claim_ending(end->status))
        return;
    bool asked_for = end->number == END_GLOBAL_EXIT;
    if (!asked_for && (!job.id.has_launcher || (end->number == END_LOST && end->pe < 0))) {
        char cause[128];
        end_describe(end, cause, sizeof cause);
        warn("ending", "%s", cause);
        wait_for_fd(-1, 0, clock_now() + PAUSE_BEFORE_EXIT);
    }
    job_exit_now();
}

static hub_message receive(void) {
    hub_message message;
    if (connection_move_fully(&to_hub, false, &message, sizeof message, NEVER) < 0)
        message = (hub_message){HUB_END, .pe = hub_pe, .status = 1, .number = END_LOST};
    if (message.kind == HUB_END)
        obey(&message);
    return message;
}

int job_derive_key(const job_id *id, const char *purpose, uint8_t key[TLS_KEY_SIZE]) {
    return connections_prepare_tls() ?: carpool_private_secret_derive(purpose, id->key, key);
}

int job_start_hub(bool for_other_machines, job_id *id) {
    bool encrypts = false;
    hub *fresh = malloc(sizeof *fresh);
    int status = fresh ? settings_encrypt(&encrypts) : fail_no_memory();
    if (status == 0)
        status = hub_open(fresh, 0, for_other_machines);
    if (status != 0) {
        free(fresh);
        return status;
    }
    fresh->id.is_encrypted = encrypts && for_other_machines;
    job_id made = fresh->id;
    status = made.is_encrypted ? job_derive_key(&made, HUB_PURPOSE, fresh->tls_key) : 0;
    if (status == 0)
        status = hub_run(fresh);
    if (status == 0) {
        *id = made;
        return 0;
    }
    hub_close(fresh);
    free(fresh);
    return status;
}

static int connect_to_hub(const job_id *id) {
    uint8_t key[TLS_KEY_SIZE];
    if (job.encrypts && id->port && !id->is_encrypted)
        return fail(ENOTSUP, "this PE must encrypt, but the process that made the job's id (under "
                             "a launcher, PE 0) does not; set CARPOOL_ENCRYPT=1 there");
    job.encrypts |= id->is_encrypted;
    int status = id->is_encrypted ? job_derive_key(id, HUB_PURPOSE, key) : 0;
    return status ?: id_connect(id, id->is_encrypted ? key : NULL, &to_hub);
}

int job_join(const job_id *id, int me, int size) {
    if (size < 1 || size > MAX_PES || me < 0 || me >= size)
        return fail(EINVAL, "there is no PE %d in a job of %d; a job has 1 to %d", me, size,
                    MAX_PES);
    job = (struct job){.id = *id, .me = me, .size = size, .left_after = UINT64_MAX};
    hub_pe = -1;
    if (size == 1 && !id->version)
        return random_fill(&job.id.name, sizeof job.id.name);
    int status = settings_encrypt(&job.encrypts) ?: connect_to_hub(id);
    if (status < 0)
        return status;
    hub_message join = {HUB_JOIN, .pe = me, .status = HUB_PROTOCOL_VERSION, .number = size};
    memcpy(join.body, id->ticket, sizeof id->ticket);
    send_to_hub(join);
    return id_chosen_host(job.host);
}

int job_exchange(const void *offer, void *offers) {
    if (to_hub.fd < 0) {
        memcpy(offers, offer, HUB_BODY_SIZE);
        return 0;
    }
    hub_message message = {.kind = HUB_OFFER};
    memcpy(message.body, offer, HUB_BODY_SIZE);
    send_to_hub(message);
    message = receive();
    message.body[HUB_BODY_SIZE - 1] = '\0';
    if (message.kind == HUB_REFUSAL)
        return fail(EINVAL, "cannot join the job: %s", message.body);
    if (message.kind != HUB_TABLE ||
        connection_move_fully(&to_hub, false, offers, (size_t)job.size * HUB_BODY_SIZE, NEVER) < 0)
        return fail(ECONNRESET, "the process that started the job has gone");
    hub_pe = message.pe;
    if (!*job.host && !tcp_own_host(to_hub.fd, job.host, sizeof job.host))
        memcpy(job.host, message.body, sizeof job.host);
    return 0;
}

/* Sequentially consistent with the outboxes' count of waiting puts. */
void job_plan_flush(void) {
    if (!atomic_load(&flush_planned) && !atomic_exchange(&flush_planned, true))
        timerfd_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = FLUSH_DELAY}, NULL);
}

job_news job_await_news(void) {
    hub_message message = {0};
    struct pollfd fds[] = {{to_hub.fd, POLLIN, 0}, {listener, POLLIN, 0}, {timer, POLLIN, 0}};
    bool has_input = connection_has_read_ahead(&to_hub);
    poll(fds, COUNT_OF(fds), has_input ? 0 : -1);
    if ((has_input || fds[0].revents) && (message = receive()).kind == HUB_SOME_LEFT &&
        atomic_load_explicit(&job.left_after, memory_order_relaxed) == UINT64_MAX) {
        job.leaver = message.pe;
        atomic_store_explicit(&job.left_after, message.number, memory_order_release);
    }
    job_news news = {.is_over = message.kind == HUB_ALL_LEFT || message.kind == HUB_END,
                     .must_flush =
                         fds[2].revents && read(timer, &(uint64_t){0}, sizeof(uint64_t)) > 0,
                     .ready_listener = fds[1].revents ? listener : -1};
    if (news.must_flush)
        atomic_store(&flush_planned, false);
    if (news.is_over)
        bell_ring(&echoed);
    return news;
}

int job_watch(int fd, void *(*watch)(void *)) {
    listener = fd;
    if (to_hub.fd < 0)
        return 0;
    atomic_store(&flush_planned, false);
    timer = fd_keep_from_children(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
    int status = timer < 0 ? fail_errno("cannot make a timer")
                           : thread_start_service(&watcher, "carpool-job", watch, NULL);
    atomic_store_explicit(&watching, status == 0, memory_order_release);
    return status;
}

void job_forget(void) {
    to_hub = (connection){.fd = -1};
    listener = timer = -1;
    atomic_store_explicit(&watching, false, memory_order_relaxed);
    atomic_store_explicit(&ender, 0, memory_order_relaxed);
    job.size = 0;
}

static void disconnect(void) {
    connection_close(&to_hub);
    fd_close(&listener);
    fd_close(&timer);
}

void job_leave(uint64_t collectives) {
    if (atomic_load_explicit(&watching, memory_order_acquire)) {
        send_to_hub((hub_message){HUB_LEAVE, .number = collectives});
        pthread_join(watcher, NULL);
        job_is_mine_to_end();
        atomic_store_explicit(&watching, false, memory_order_relaxed);
    }
    disconnect();
}

/* The hub may be in this process, so it must have told everybody before we go. */
static void announce(int status, end_cause cause) {
    uint32_t seen = bell_read(&echoed);
    if (to_hub.fd < 0 || send_to_hub((hub_message){HUB_END, .status = status, .number = cause}) < 0)
        return;
    if (atomic_load_explicit(&watching, memory_order_acquire))
        bell_wait(&echoed, seen, clock_now() + ECHO_LIMIT);
    else if (!connection_has_read_ahead(&to_hub))
        wait_for_fd(to_hub.fd, POLLIN, clock_now() + ECHO_LIMIT);
}

void job_give_up(void) {
    launch_give_up();
    announce(1, END_ERROR);
    disconnect();
}

void job_end(int status, end_cause cause) {
    if (job_is_mine_to_end())
        return; /* an exit handler has called again */
    while (!claim_ending(status))
        pause();
    if (to_hub.fd >= 0) /* a launcher may not wait for the exit handlers */
        flush_for_a_while(false);
    announce(status, cause);
}

void job_abort(void) {
    job_end(1, END_ERROR);
    if (environment_wants_debugging())
        abort();
    job_exit_now();
}

void job_lose(const char *call, int pe) {
    job_exit_if_ending();
    wait_for_fd(-1, 0, clock_now() + ECHO_LIMIT);
    job_is_mine_to_end();
    die(call, "cannot reach PE %d: %s", pe, carpool_error());
}

bool job_is_mine_to_end(void) {
    uint64_t who = atomic_load_explicit(&ender, memory_order_relaxed);
    if (who && who != carpool_private_thread()->id)
        for (;;)
            pause();
    return who;
}

void job_exit_now(void) {
    flush_for_a_while(true);
    _exit(atomic_load_explicit(&end_status, memory_order_relaxed));
}

void job_exit_if_ending(void) {
    if (atomic_load_explicit(&ender, memory_order_relaxed) == carpool_private_thread()->id)
        job_exit_now();
}
