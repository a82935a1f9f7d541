#include "base/fork.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/socket.h"
#include "base/text.h"
#include "base/thread.h"
#include "device/host.h"
#include "preempt/client_state.h"

#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#define RETRY_INTERVAL (5 * HEARTBEAT) /* for a seat */

static SLIST_HEAD(, scheduler_client) clients;
static job_settings settings;
static bool inherited;
static pthread_rwlock_t tending = PTHREAD_RWLOCK_INITIALIZER;

static void read_settings(void) {
    job_settings_parse(setting_get(SETTING_RUN), &settings);
}

const job_settings *run_settings(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_settings);
    return &settings;
}

bool clients_are_inherited(void) {
    return inherited;
}

static void reset_in_child(void) {
    inherited = true;
    scheduler_client *each = NULL;
    SLIST_FOREACH(each, &clients, link) {
        pthread_mutex_init(&each->lock, NULL);
        each->board = NULL;
        each->bell = -1;
        each->launches.table = NULL; /* a child does not inherit the mapping */
        client_map_vacant_seat(each);
    }
}

seat *client_seat(const scheduler_client *client) {
    return client->seat;
}

seat_mode client_mode(const scheduler_client *client) {
    return READ(client->seat->mode);
}

bool client_is_unopposed(const scheduler_client *client) {
    seat_mode mode = client_mode(client);
    return mode == SEAT_ALONE || (mode == SEAT_WATCHED && READ(client->seat->rivals_idle));
}

/* Under the lock. Visits the other seats of the job until `visit` gives true. */
static bool any_sibling(const scheduler_client *client,
                        bool (*visit)(const struct scheduler_client *, seat *)) {
    uint32_t count = client->board ? READ(client->board->seats) : 0;
    for (uint32_t i = 0; i < MIN(count, BOARD_SEATS); i++) {
        seat *other = board_seat(client->board, host_page_size(), i);
        if (READ(other->job) == client->job && visit(client, other))
            return true;
    }
    return false;
}

static bool is_ahead(const scheduler_client *client, seat *other) {
    return READ(other->running) && READ(other->joint_launches) > client->joint_launches;
}

static bool wake_if_behind(const scheduler_client *client, seat *other) {
    if (!READ(other->open) && READ(other->joint_launches) < client->joint_launches)
        word_ring(&other->rings);
    return false;
}

bool client_is_open(scheduler_client *client) {
    if (READ(client->seat->open))
        return true;
    pthread_mutex_lock(&client->lock);
    bool is_behind = any_sibling(client, is_ahead);
    pthread_mutex_unlock(&client->lock);
    return is_behind;
}

void client_count_joint(scheduler_client *client) {
    pthread_mutex_lock(&client->lock);
    client->joint_launches++;
    client_publish(client);
    any_sibling(client, wake_if_behind);
    pthread_mutex_unlock(&client->lock);
}

void client_await_change(scheduler_client *client, bool was_open, instant deadline) {
    /* Acquire, pairs with word_ring(). */
    uint32_t seen = atomic_load_explicit(&client->seat->rings, memory_order_acquire);
    if (client_is_open(client) == was_open)
        word_wait(&client->seat->rings, seen, MIN(deadline, clock_now() + HEARTBEAT));
}

void client_ring(scheduler_client *client) {
    int code = errno;
    if (client->bell >= 0)
        socket_send(client->bell, "", 1, NULL); /* if it is full, it has been rung */
    errno = code;
}

void client_publish(scheduler_client *client) {
    seat *seat = client->seat;
    WRITE(seat->beats, READ(seat->beats) + 1);
    WRITE(seat->busy, client->busy);
    WRITE(seat->running, client->running);
    WRITE(seat->time, client->time);
    WRITE(seat->job, client->job);
    WRITE(seat->joint_launches, client->joint_launches);
    WRITE(seat->preemptions, client->preemptions);
    atomic_store_explicit(&seat->allocated, client->allocated, memory_order_seq_cst);
}

/* The daemon, which is rung next, decides the same or puts it right. */
static void hold_those_outranked(const scheduler_client *client) {
    if (!client->board || !READ(client->seat->open) || client_mode(client) == SEAT_ALONE)
        return;
    uint32_t count = READ(client->board->seats);
    for (uint32_t i = 0; i < MIN(count, BOARD_SEATS); i++) {
        seat *other = board_seat(client->board, host_page_size(), i);
        if (READ(other->mode) == SEAT_GATED && READ(other->priority) < READ(client->seat->priority))
            WRITE(other->open, false);
    }
}

/* These four are called under the lock. */

static void remind(scheduler_client *client, instant at) {
    client->reminder = MIN(client->reminder, at);
    if (at < client->wakes_at) {
        client->wakes_at = 0;
        word_ring(&client->seat->rings);
    }
}

static void count_time(scheduler_client *client, instant now) {
    if (client->running && now > client->counted_at)
        client->time += (uint64_t)(now - client->counted_at);
    client->counted_at = MAX(client->counted_at, now);
}

static void follow_work(scheduler_client *client) {
    bool works = client->arrivals || client->running || client->held;
    if (works) {
        linger_cancel(&client->linger);
    } else if (client->busy && client->linger.due == NEVER) {
        linger_begin(&client->linger, clock_now());
        remind(client, client->linger.due);
    }
    if (works && !client->busy) {
        client->busy = true;
        client_publish(client);
        hold_those_outranked(client);
        client_ring(client);
    }
}

static void end_linger(scheduler_client *client, instant now) {
    bool ends = linger_is_over(&client->linger, now);
    client->busy &= !ends;
    count_time(client, now);
    client_publish(client);
    if (ends)
        client_ring(client);
}

static void count_arrival(scheduler_client *client, int change) {
    pthread_mutex_lock(&client->lock);
    INVARIANT(client->arrivals || change > 0);
    client->arrivals += change;
    follow_work(client);
    pthread_mutex_unlock(&client->lock);
}

void client_begin_call(scheduler_client *client) {
    count_arrival(client, 1);
}

void client_end_call(scheduler_client *client) {
    count_arrival(client, -1);
}

void client_begin_wait(scheduler_client *client) {
    pthread_mutex_lock(&client->lock);
    linger_add_waiter(&client->linger);
    pthread_mutex_unlock(&client->lock);
}

void client_end_wait(scheduler_client *client) {
    pthread_mutex_lock(&client->lock);
    linger_remove_waiter(&client->linger, clock_now());
    pthread_mutex_unlock(&client->lock);
}

void client_report(scheduler_client *client, bool running, bool held) {
    pthread_mutex_lock(&client->lock);
    if (running != client->running || held != client->held) {
        bool has_left = client->running && !running && !READ(client->seat->open);
        count_time(client, clock_now());
        client->preemptions += held && !client->held;
        if (held != client->held)
            LOG(DEBUG, PREEMPT, "work on %s %s", client->uuid, held ? "is held" : "goes on");
        client->running = running;
        client->held = held;
        client_publish(client);
        follow_work(client);
        if (has_left)
            client_ring(client);
        if (running && client->joint_launches)
            any_sibling(client, wake_if_behind);
    }
    pthread_mutex_unlock(&client->lock);
}

void client_remind(scheduler_client *client, instant at) {
    pthread_mutex_lock(&client->lock);
    remind(client, at);
    pthread_mutex_unlock(&client->lock);
}

void clients_stop_tending(void) {
    static atomic_flag stopped = ATOMIC_FLAG_INIT;
    if (!inherited && !atomic_flag_test_and_set_explicit(&stopped, memory_order_relaxed))
        pthread_rwlock_timedwrlock(&tending, &(struct timespec){.tv_sec = time(NULL) + 2});
}

static instant run_tender(const scheduler_client *client) {
    if (pthread_rwlock_tryrdlock(&tending))
        return NEVER;
    instant again = client->tend(client->context);
    pthread_rwlock_unlock(&tending);
    return again;
}

static void *serve(void *context) {
    scheduler_client *client = context;
    prctl(PR_SET_TIMERSLACK, 1);
    for (instant beat_at = 0, retry_at = clock_now() + RETRY_INTERVAL;;) {
        instant now = clock_now();
        if (now >= beat_at) {
            if (client_check_daemon(client, now) && now >= retry_at) {
                run_tender(client); /* what was held must not wait for this */
                client_take_seat(client, false);
                retry_at = clock_now() + RETRY_INTERVAL;
            }
            beat_at = now + HEARTBEAT;
        }
        pthread_mutex_lock(&client->lock);
        client->wakes_at = 0;
        client->reminder = NEVER;
        pthread_mutex_unlock(&client->lock);
        /* Acquire, pairs with word_ring(). */
        uint32_t seen = atomic_load_explicit(&client->seat->rings, memory_order_acquire);
        instant next = run_tender(client);
        pthread_mutex_lock(&client->lock);
        end_linger(client, clock_now());
        next = client->wakes_at =
            MIN(MIN(next, beat_at), MIN(client->reminder, client->linger.due));
        pthread_mutex_unlock(&client->lock);
        word_wait(&client->seat->rings, seen, next);
    }
    return NULL;
}

scheduler_client *client_create(const char *uuid, uint64_t device_size, preempt_level level,
                                client_tender *tend, void *context) {
    scheduler_client *fresh = calloc(1, sizeof *fresh); /* most of `launches` is never touched */
    if (!fresh)
        return NULL;
    fresh->device_size = device_size;
    fresh->tend = tend;
    fresh->context = context;
    pthread_mutex_init(&fresh->lock, NULL);
    fresh->bell = -1;
    fresh->linger = NO_LINGER;
    fresh->reminder = NEVER;
    fresh->level = level;
    fresh->allowance = (allowance){UINT64_MAX, INT64_MAX, 0};
    const char *job = setting_get(SETTING_JOB) ?: "";
    fresh->job = hash_bytes(run_settings()->run, job, strlen(job));
    text_copy(fresh->uuid, sizeof fresh->uuid, uuid);
    if (client_map_vacant_seat(fresh) < 0) {
        free(fresh);
        return NULL;
    }
    fork_lock();
    fork_on_child(reset_in_child);
    SLIST_INSERT_HEAD(&clients, fresh, link);
    fork_unlock();
    client_take_seat(fresh, true);
    pthread_t thread;
    if (thread_start_service(&thread, "carpool-client", serve, fresh) != 0) {
        client_map_vacant_seat(fresh);
        return NULL;
    }
    pthread_detach(thread);
    return fresh;
}
