/* Races in the engine, for the sanitizers. Two engines in this process stand for two processes. */
#include "support.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#define SIZE (8 * MIB)
#define THREADS 4
#define MANY 100000

/* ThreadSanitizer cannot see UCX's own locks. */
static const char *const transports[] = {"mapped", "copy", "tcp",
#ifndef __SANITIZE_THREAD__
                                         "ucx"
#endif
};

/* ThreadSanitizer notes what sendmsg() read only once it returns. By then the peer may have the
 * bytes, and have written there again. */
const char *__tsan_default_suppressions(void) { // NOLINT(bugprone-reserved-identifier): its name
    return "race:flow_send\n";
}

/* How the next pair's target has its memory. */
static const char *card;
static bool suspends;

typedef struct pair {
    carpool_engine *engine, *target;
    char *memory;
    carpool_buffer *buffer;
    carpool_region *mine, *exposed;
    carpool_peer *peer;
    carpool_remote *theirs;
    atomic_uint threads;
} pair;

static void pair_open(pair *pair, const char *transport) {
    *pair = (struct pair){.memory = calloc(1, SIZE)};
    carpool_engine_options listening = {sizeof listening, .listen = "127.0.0.1:0"};
    carpool_region_options named = {sizeof named, .name = "kv", .access = CARPOOL_READ_WRITE,
                                    .suspend = suspends};
    carpool_buffer_options place = {sizeof place, .device = card};
    carpool_peer_options forced = {sizeof forced, .transport = transport};
    OK(carpool_buffer_alloc(SIZE, &place, &pair->buffer));
    OK(carpool_engine_create(&listening, &pair->target));
    OK(carpool_region_register(pair->target, carpool_buffer_address(pair->buffer), SIZE, &named,
                               &pair->exposed));
    OK(carpool_engine_create(NULL, &pair->engine));
    OK(carpool_region_register(pair->engine, pair->memory, SIZE, NULL, &pair->mine));
    OK(carpool_peer_connect(pair->engine, carpool_engine_address(pair->target), &forced,
                            &pair->peer));
    OK(carpool_remote_open(pair->peer, "kv", 10, &pair->theirs));
    assert_string_equal(carpool_remote_transport(pair->theirs), transport);
}

enum {
    PARTS = 7
};

static void close_part(pair *pair, uint64_t part) {
    if (part == 0)
        OK(carpool_engine_close(pair->engine));
    if (part == 1)
        OK(carpool_engine_close(pair->target));
    if (part == 2) {
        OK(carpool_region_close(pair->mine));
        free(pair->memory);
        pair->memory = NULL;
    }
    if (part == 3)
        OK(carpool_region_close(pair->exposed));
    if (part == 4)
        carpool_buffer_close(pair->buffer);
    if (part == 5)
        carpool_peer_close(pair->peer);
    if (part == 6)
        carpool_remote_close(pair->theirs);
}

static void pair_close(pair *pair, uint64_t seed) {
    bool closed[PARTS] = {0};
    for (int left = PARTS; left;) {
        uint64_t part = next_random(&seed, PARTS);
        if (!closed[part])
            close_part(pair, part);
        left -= !closed[part];
        closed[part] = true;
    }
}

static int transfer(pair *pair, bool write, carpool_span span,
                    const carpool_request_options *options, carpool_request **request) {
    return (write ? carpool_peer_write : carpool_peer_read)(pair->peer, pair->mine, pair->theirs,
                                                            &span, 1, options, request);
}

static int transfer_and_wait(pair *pair, bool write, carpool_span span,
                             const carpool_request_options *options) {
    carpool_request *request = NULL;
    OK(transfer(pair, write, span, options, &request));
    int status = carpool_request_wait(request, 60);
    carpool_request_close(request);
    return status;
}

static void everything_can_be_closed_mid_transfer_in_any_order(void **state) {
    (void)state;
    static uint64_t ids[MANY];
    for (uint64_t i = 0; i < MANY; i++)
        ids[i] = i * 7919 % MANY;
    carpool_request_options notifying = {sizeof notifying, .notify = "x", .notify_size = 1};
    for (uint64_t round = 0; round < 80; round++) {
        pair pair;
        pair_open(&pair, transports[round % COUNT_OF(transports)]);
        carpool_layer layer = {.local = pair.mine, .remote = pair.theirs, .block_size = 80};
        carpool_request *request = NULL;
        OK((round % 2 ? carpool_peer_write_blocks : carpool_peer_read_blocks)(
            pair.peer, &layer, 1, ids, ids, MANY, &notifying, &request));
        if (round % 5 == 0)
            carpool_request_close(request);
        usleep(round * 10);
        pair_close(&pair, round);
        if (round % 5) {
            int status = carpool_request_wait(request, 0);
            REQUIRE(!status || status == -ECANCELED || status == -ESTALE || status == -ECONNRESET);
            carpool_request_close(request);
        }
        assert_int_equal(pool_used(), 0);
    }
}

/* Each thread has its own part of both regions, and reads back what it wrote. */
static void *write_and_read_back(void *context) {
    pair *pair = context;
    uint64_t seed = atomic_fetch_add(&pair->threads, 1), half = SIZE / THREADS / 2;
    uint64_t base = seed * 2 * half;
    carpool_request_options notifying = {sizeof notifying, .notify = "x", .notify_size = 1};
    for (int round = 1; round <= 100; round++) {
        uint64_t length = 1 + next_random(&seed, round % 4 ? 300 : half);
        memset(pair->memory + base, round, length);
        OK(transfer_and_wait(pair, true, (carpool_span){base, base, length}, NULL));
        OK(transfer_and_wait(pair, false, (carpool_span){base + half, base, length}, &notifying));
        OK(memcmp(pair->memory + base, pair->memory + base + half, length));
    }
    return NULL;
}

static void threads_share_one_peer(void **state) {
    (void)state;
    for (size_t kind = 0; kind < COUNT_OF(transports); kind++) {
        pair pair;
        pthread_t threads[THREADS];
        pair_open(&pair, transports[kind]);
        for (int i = 0; i < THREADS; i++)
            OK(pthread_create(&threads[i], NULL, write_and_read_back, &pair));
        for (int i = 0; i < THREADS * 100; i++) {
            carpool_notification *notification = NULL;
            OK(carpool_notification_receive(pair.target, 60, &notification));
            assert_memory_equal(notification->data, "x", notification->size);
            carpool_notification_close(notification);
        }
        for (int i = 0; i < THREADS; i++)
            OK(pthread_join(threads[i], NULL));
        pair_close(&pair, kind);
    }
}

static void nothing_lands_after_a_fence(void **state) {
    (void)state;
    for (size_t kind = 0; kind < COUNT_OF(transports); kind++) {
        pair pair;
        pair_open(&pair, transports[kind]);
        char *exposed = carpool_buffer_address(pair.buffer);
        memset(pair.memory, 1, SIZE);
        for (unsigned round = 0; round < 40; round++) {
            carpool_request *request = NULL;
            OK(transfer(&pair, true, (carpool_span){0, 0, SIZE}, NULL, &request));
            usleep(round * 20);
            OK(carpool_region_fence(pair.exposed, NULL, 60));
            for (uint64_t at = 0; at < SIZE; at += 4 * KIB)
                exposed[at] = 2;
            int status = carpool_request_wait(request, 60);
            REQUIRE(status == 0 || status == -ECANCELED);
            carpool_request_close(request);
            for (uint64_t at = 0; at < SIZE; at += 4 * KIB)
                REQUIRE(exposed[at] == 2);
        }
        pair_close(&pair, kind);
    }
}

static void *use_until_refused(void *context) {
    pair *pair = context;
    uint64_t index = atomic_fetch_add(&pair->threads, 1), part = SIZE / THREADS;
    carpool_span span = {index * part, index * part, index % 2 ? 8 : part};
    for (int status = 0; status == 0;) {
        carpool_remote *another = NULL;
        if (index == 0 && carpool_remote_open(pair->peer, "kv", 0, &another) == 0)
            carpool_remote_close(another);
        status = transfer_and_wait(pair, index < 2, span, NULL);
        REQUIRE(!status || status == -ECANCELED || status == -ESTALE || status == -ECONNRESET);
    }
    return NULL;
}

static void every_ending_stops_threads_that_are_posting(void **state) {
    (void)state;
    for (unsigned round = 0; round < 60; round++) {
        pair pair;
        pthread_t threads[THREADS];
        pair_open(&pair, transports[round % COUNT_OF(transports)]);
        for (int i = 0; i < THREADS; i++)
            OK(pthread_create(&threads[i], NULL, use_until_refused, &pair));
        usleep(2000);
        if (round % 5 == 0)
            carpool_peer_disconnect(pair.peer);
        else if (round % 5 < 3)
            OK(carpool_region_deregister(round % 5 == 1 ? pair.mine : pair.exposed, 60));
        else
            OK(carpool_engine_shutdown(round % 5 == 3 ? pair.engine : pair.target, 60));
        for (int i = 0; i < THREADS; i++)
            OK(pthread_join(threads[i], NULL));
        pair_close(&pair, round);
        assert_int_equal(pool_used(), 0);
    }
}

static void *sleep_until_told(void *context) {
    const pair *pair = context;
    for (unsigned round = 0; atomic_load(&pair->threads) <= THREADS; round++) {
        OK(carpool_group_sleep(NULL, 60, NULL));
        usleep(round % 3 * 200);
        OK(carpool_group_wake(NULL, 60, NULL));
        usleep(round % 4 * 8000);
    }
    return NULL;
}

static void *open_until_told(void *context) {
    pair *pair = context;
    while (atomic_load(&pair->threads) <= THREADS) {
        carpool_remote *another = NULL;
        OK(carpool_remote_open(pair->peer, "kv", 60, &another));
        OK(strcmp(carpool_remote_transport(another), carpool_remote_transport(pair->theirs)));
        carpool_remote_close(another);
        usleep(3000);
    }
    return NULL;
}

static void threads_carry_on_through_sleeps(void **state) {
    card = *state;
    suspends = true;
    for (size_t kind = 0; kind < COUNT_OF(transports); kind += card ? 2 : 1) {
        pair pair;
        pthread_t threads[THREADS + 2];
        pair_open(&pair, transports[kind]);
        for (int i = 0; i < THREADS + 2; i++)
            OK(pthread_create(&threads[i], NULL,
                              i < THREADS ? write_and_read_back
                              : i % 2     ? sleep_until_told
                                          : open_until_told,
                              &pair));
        for (int i = 0; i < THREADS + 2; i++) {
            atomic_fetch_add(&pair.threads, i == THREADS);
            OK(pthread_join(threads[i], NULL));
        }
        pair_close(&pair, kind);
    }
    card = NULL;
    suspends = false;
}

static void *count_up(void *context) {
    pair *pair = context;
    carpool_atomic add = {pair->theirs, .operation = CARPOOL_ADD, .value = 1};
    for (uint64_t round = 0, last = 0; round < 1000; round++) {
        carpool_request *request = NULL;
        OK(carpool_peer_atomic(pair->peer, &add, NULL, &request));
        OK(carpool_request_wait(request, 60));
        REQUIRE(carpool_request_value(request) >= last);
        last = carpool_request_value(request) + 1;
        carpool_request_close(request);
    }
    return NULL;
}

static void threads_count_on_one_word(void **state) {
    (void)state;
    for (size_t kind = 0; kind < COUNT_OF(transports); kind++) {
        pair pair;
        pthread_t threads[THREADS];
        pair_open(&pair, transports[kind]);
        for (int i = 0; i < THREADS; i++)
            OK(pthread_create(&threads[i], NULL, count_up, &pair));
        for (int i = 0; i < THREADS; i++)
            OK(pthread_join(threads[i], NULL));
        assert_int_equal(atomic_load((_Atomic uint64_t *)carpool_buffer_address(pair.buffer)),
                         THREADS * 1000);
        pair_close(&pair, kind);
    }
}

static void connecting_can_be_dropped_at_any_point(void **state) {
    (void)state;
    carpool_engine_options listening = {sizeof listening, .listen = "127.0.0.1:0"};
    carpool_peer_options forced = {sizeof forced, .transport = "tcp"};
    carpool_engine *target = NULL;
    OK(carpool_engine_create(&listening, &target));
    for (unsigned round = 0; round < 60; round++) {
        carpool_engine *engine = NULL;
        carpool_request *request = NULL;
        OK(carpool_engine_create(NULL, &engine));
        OK(carpool_peer_connect_async(engine, carpool_engine_address(target), &forced, &request));
        usleep(round * 30);
        if (round % 3 == 0)
            carpool_request_cancel(request);
        if (round % 3 == 1)
            OK(carpool_request_wait(request, 60));
        carpool_peer *peer = carpool_request_peer(request);
        REQUIRE(peer || round % 3 != 1);
        carpool_request_close(request);
        OK(carpool_engine_close(engine));
        carpool_peer_close(peer);
    }
    OK(carpool_engine_close(target));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_DAEMON(everything_can_be_closed_mid_transfer_in_any_order),
        WITH_DAEMON(threads_share_one_peer),
        WITH_DAEMON(nothing_lands_after_a_fence),
        WITH_DAEMON(connecting_can_be_dropped_at_any_point),
        WITH_DAEMON(threads_count_on_one_word),
        WITH_DAEMON(threads_carry_on_through_sleeps),
        cmocka_unit_test_prestate_setup_teardown(threads_carry_on_through_sleeps, start_daemon,
                                                 stop_daemon, "cuda:0"),
        WITH_DAEMON(every_ending_stops_threads_that_are_posting),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
