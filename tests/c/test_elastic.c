/* Races around elastic buffers, for the sanitizers. */
#include "support.h"

#include <pthread.h>
#include <stdatomic.h>

#define PAGE (64 * KIB)
#define PAGES 16
#define ROUNDS 150

const char *__tsan_default_suppressions(void) { // NOLINT(bugprone-reserved-identifier): its name
    return "race:flow_send\n";                  /* see test_transfer.c */
}

typedef struct scene {
    carpool_group *group;
    carpool_buffer *buffer;
    carpool_peer *peer;
    carpool_region *mine;
    carpool_remote *theirs;
    atomic_bool ends;
    atomic_uint landed, refused;
} scene;

static int write_page(scene *scene, uint64_t page, uint64_t size) {
    carpool_request *request = NULL;
    OK(carpool_peer_write(scene->peer, scene->mine, scene->theirs,
                          &(carpool_span){0, page * PAGE, size}, 1, NULL, &request));
    int status = carpool_request_wait(request, 60);
    carpool_request_close(request);
    return status;
}

/* Page 0 stays, and page 1 comes and goes. */
static void *keep_writing(void *context) {
    scene *scene = context;
    for (unsigned round = 0; !scene->ends; round++) {
        OK(write_page(scene, 0, PAGE));
        int status = write_page(scene, 1, round % 2 ? PAGE : 8);
        REQUIRE(status == 0 || status == -EFAULT);
        ++*(status ? &scene->refused : &scene->landed);
    }
    return NULL;
}

static void race_with_a_writer(const char *transport) {
    static char ones[PAGE];
    scene scene = {0};
    carpool_engine *engine = NULL, *target = NULL;
    carpool_region *exposed = NULL;
    carpool_elastic_options small = {sizeof small, .page_size = PAGE};
    carpool_region_options named = {sizeof named, .name = "kv", .access = CARPOOL_READ_WRITE};
    carpool_peer_options forced = {sizeof forced, .transport = transport};
    OK(carpool_elastic_create(PAGES * PAGE, &small, &scene.buffer));
    OK(carpool_elastic_commit(scene.buffer, &(carpool_range){0, PAGE}, 1, NULL));
    OK(carpool_engine_create(NULL, &target));
    OK(carpool_engine_create(NULL, &engine));
    OK(carpool_region_register(target, carpool_buffer_address(scene.buffer), PAGES * PAGE, &named,
                               &exposed));
    OK(carpool_region_register(engine, memset(ones, 1, PAGE), PAGE, NULL, &scene.mine));
    OK(carpool_peer_connect(engine, carpool_engine_address(target), &forced, &scene.peer));
    OK(carpool_remote_open(scene.peer, "kv", 10, &scene.theirs));
    pthread_t thread;
    OK(pthread_create(&thread, NULL, keep_writing, &scene));
    while (scene.landed < ROUNDS || scene.refused < ROUNDS) {
        OK(carpool_elastic_commit(scene.buffer, &(carpool_range){PAGE, PAGE}, 1, NULL));
        for (unsigned seen = scene.landed; scene.landed == seen;)
            sched_yield();
        OK(carpool_elastic_decommit(scene.buffer, &(carpool_range){PAGE, PAGE}, 1, 60));
        for (unsigned seen = scene.refused; scene.refused == seen;)
            sched_yield();
    }
    scene.ends = true;
    pthread_join(thread, NULL);
    OK(carpool_elastic_commit(scene.buffer, &(carpool_range){PAGE, PAGE}, 1, NULL));
    REQUIRE(!memchr((char *)carpool_buffer_address(scene.buffer) + PAGE, 1, PAGE));
    carpool_buffer_close(scene.buffer);
    carpool_remote_close(scene.theirs);
    carpool_peer_close(scene.peer);
    OK(carpool_region_close(scene.mine) ?: carpool_region_close(exposed));
    OK(carpool_engine_close(engine) ?: carpool_engine_close(target));
}

static void nothing_lands_in_a_page_that_has_gone(void **state) {
    (void)state;
    race_with_a_writer("mapped");
    race_with_a_writer("copy");
    race_with_a_writer("tcp");
#ifndef __SANITIZE_THREAD__
    race_with_a_writer("ucx");
#endif
    assert_int_equal(pool_used(), 0);
}

/* A change of a job's settings has the agent give back the slack. */
static void *keep_trimming_and_sleeping(void *context) {
    scene *scene = context;
    while (!scene->ends) {
        OK(carpool_job_set_priority(NULL, 0));
        OK(carpool_group_sleep(scene->group, 60, NULL));
        OK(carpool_group_wake(scene->group, 60, NULL));
    }
    return NULL;
}

static void *come_and_go(void *context) {
    const scene *scene = context;
    uint64_t random = (uint64_t)pthread_self();
    carpool_elastic_options options = {sizeof options, .group = scene->group, .page_size = PAGE};
    for (int round = 0; round < ROUNDS; round++) {
        carpool_buffer *own = NULL;
        OK(carpool_elastic_create(PAGE * PAGES, &options, &own));
        carpool_buffer *buffer = round % 2 ? own : scene->buffer;
        carpool_range range = {0, next_random(&random, PAGES) * PAGE};
        int status = carpool_elastic_commit(buffer, &range, 1, NULL);
        REQUIRE(status == 0 || status == -EBUSY);
        OK(carpool_elastic_set_minimum(buffer, next_random(&random, 3) * PAGE, NULL));
        range.size = next_random(&random, PAGES) * PAGE;
        OK(carpool_elastic_decommit(buffer, &range, 1, 60));
        REQUIRE(carpool_elastic_wanted(buffer) == 0);
        carpool_buffer_close(own);
    }
    return NULL;
}

static void the_charge_follows_threads_sleeps_and_the_agent(void **state) {
    (void)state;
    scene scene = {0};
    OK(carpool_group_create("racing", NULL, &scene.group));
    carpool_elastic_options options = {sizeof options, .group = scene.group, .page_size = PAGE};
    OK(carpool_elastic_create(PAGES * PAGE, &options, &scene.buffer));
    pthread_t threads[3];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        OK(pthread_create(&threads[i], NULL, i ? come_and_go : keep_trimming_and_sleeping, &scene));
    for (size_t i = COUNT_OF(threads); i-- > 0;) {
        scene.ends = !i;
        pthread_join(threads[i], NULL);
    }
    OK(carpool_elastic_commit(scene.buffer, &(carpool_range){0, PAGES * PAGE}, 1, NULL));
    assert_int_equal(carpool_elastic_committed(scene.buffer), PAGES * PAGE);
    while (pool_used() != PAGES * PAGE) /* the agent may be giving back the last slack */
        sched_yield();
    carpool_buffer_close(scene.buffer);
    carpool_group_close(scene.group);
}

static void other_buffers_are_refused(void **state) {
    (void)state;
    carpool_buffer *plain = NULL;
    OK(carpool_buffer_alloc(4 * MIB, NULL, &plain));
    assert_int_equal(carpool_elastic_commit(plain, &(carpool_range){0, 1}, 1, NULL), -EINVAL);
    assert_int_equal(carpool_elastic_decommit(plain, NULL, 0, 0), -EINVAL);
    assert_int_equal(carpool_elastic_set_minimum(plain, 0, NULL), -EINVAL);
    assert_int_equal(carpool_elastic_wait(plain, 0), -EINVAL);
    assert_int_equal(carpool_elastic_page_size(plain) + carpool_elastic_committed(plain), 0);
    carpool_buffer_close(plain);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_DAEMON(nothing_lands_in_a_page_that_has_gone),
        WITH_DAEMON(the_charge_follows_threads_sleeps_and_the_agent),
        WITH_DAEMON(other_buffers_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
