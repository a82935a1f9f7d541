/* Buffers, segments and the loader, through the C API and from several threads. */
#include "support.h"

#include "base/text.h"
#include "loader/loader.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#define THREADS 6

static int count_attached(const carpool_segment_info *segment, void *total) {
    *(unsigned *)total += segment->attached;
    return 0;
}

static void a_segment_carries_its_table(void **state) {
    (void)state;
    carpool_segment *draft = NULL, *opened = NULL;
    carpool_tensor tensor = {sizeof tensor,          "w", "I16", .offset = 4, .dimensions = 1,
                             .shape = (int64_t[]){2}};
    OK(carpool_segment_create("name", 8, NULL, &draft));
    memcpy(carpool_segment_address(draft), "1234567", 8);
    OK(carpool_segment_add_tensor(draft, &tensor));
    assert_int_equal(carpool_segment_add_tensor(draft, &tensor), -EINVAL);
    OK(carpool_segment_add_metadata(draft, "step", "7"));
    assert_int_equal(carpool_segment_open("name", NULL, &opened), -ENOENT);
    assert_null(opened);
    OK(carpool_segment_publish(draft, false));
    assert_int_equal(carpool_segment_add_metadata(draft, "late", ""), -EINVAL);

    OK(carpool_segment_open("name", NULL, &opened));
    unsigned attached = 0;
    OK(carpool_segment_list(false, count_attached, &attached));
    assert_int_equal(attached, 2);
    carpool_segment_close(draft);
    OK(carpool_segment_remove("name", NULL));
    const carpool_tensor *found = carpool_segment_find_tensor(opened, "w");
    assert_string_equal((char *)carpool_segment_address(opened) + found->offset, "567");
    assert_int_equal(found->size, 4);
    assert_string_equal(carpool_segment_metadata(opened, 0, NULL), "7");
    assert_null(carpool_segment_tensor(opened, 1));
    carpool_segment_close(opened);
    assert_int_equal(pool_used(), 0);
}

static void run_threads(void *(*run)(void *), void *context) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        OK(pthread_create(&threads[i], NULL, run, context));
    for (int i = 0; i < THREADS; i++)
        OK(pthread_join(threads[i], NULL));
}

static void *claim_each_name(void *creations) {
    carpool_segment_options options = {.struct_size = sizeof options, .timeout = CARPOOL_FOREVER};
    for (int i = 0; i < 100; i++) {
        char name[8];
        text_format(name, sizeof name, "%d", i);
        carpool_segment *segment = NULL;
        OK(carpool_segment_claim(name, &options, &segment));
        if (carpool_segment_describe(segment)->version == 0) {
            atomic_fetch_add((atomic_int *)creations, 1);
            OK(carpool_segment_reserve(segment, sizeof name));
            text_copy(carpool_segment_address(segment), sizeof name, name);
            OK(carpool_segment_publish(segment, false));
        }
        OK(strcmp(carpool_segment_address(segment), name));
        carpool_segment_close(segment);
    }
    return NULL;
}

static void one_of_many_threads_creates_each_name(void **state) {
    (void)state;
    atomic_int creations = 0;
    run_threads(claim_each_name, &creations);
    assert_int_equal(creations, 100);
}

static void *churn(void *seeds) {
    uint64_t seed = atomic_fetch_add((atomic_uint *)seeds, 1);
    carpool_segment_options replacing = {.struct_size = sizeof replacing, .replace = true};
    for (int step = 0; step < 400; step++) {
        carpool_segment *segment = NULL;
        carpool_buffer *buffer = NULL;
        int status = 0;
        uint64_t choice = next_random(&seed, 5);
        if (choice == 0)
            OK(carpool_buffer_alloc(next_random(&seed, MIB), NULL, &buffer));
        if (choice == 1 || choice == 2)
            OK(carpool_segment_create("name", 9999, &replacing, &segment));
        if (choice == 2)
            OK(carpool_segment_publish(segment, step % 2));
        if (choice == 3)
            status = carpool_segment_open("name", NULL, &segment);
        if (choice == 4)
            status = carpool_segment_remove("name", NULL);
        REQUIRE(status == 0 || status == -ENOENT);
        carpool_segment_close(segment);
        carpool_buffer_close(buffer);
    }
    return NULL;
}

static void the_ledger_balances_after_random_use(void **state) {
    (void)state;
    atomic_uint seeds = 0;
    run_threads(churn, &seeds);
    carpool_segment_remove("name", NULL);
    assert_int_equal(pool_used(), 0);
}

static void a_damaged_checkpoint_loads_or_leaves_nothing(void **state) {
    (void)state;
    static const char header[] =
        "{\"__metadata__\":{\"k\":\"v\"},\"a\":{\"dtype\":\"I16\",\"shape\":[2,2],\"data_offsets\":"
        "[0,8]},\"b\":{\"dtype\":\"F4\",\"shape\":[8],\"data_offsets\":[8,12]}}";
    char path[64], bytes[8 + sizeof header - 1 + 12] = {(char)(sizeof header - 1)};
    text_format(path, sizeof path, "%s/m.safetensors", test_folder());
    uint64_t seed = 3;
    int loads = 0;
    for (int round = 0; round < 1500; round++) {
        memcpy(bytes + 8, header, sizeof header - 1);
        for (int i = 0; i < round % 3; i++)
            bytes[8 + next_random(&seed, sizeof header)] = "0129-\"[]{},"[next_random(&seed, 11)];
        FILE *file = fopen(path, "w");
        REQUIRE(file && fwrite(bytes, sizeof bytes, 1, file) == 1 && fclose(file) == 0);
        carpool_segment *segment = NULL;
        bool loaded = false;
        int status =
            loader_load("name", path,
                        &(carpool_segment_options){.struct_size = sizeof(carpool_segment_options)},
                        false, &segment, &loaded);
        REQUIRE(status == 0 || (round % 3 && status == -EINVAL));
        carpool_segment_close(segment);
        loads += carpool_segment_remove("name", NULL) == 0;
        assert_int_equal(pool_used(), 0);
    }
    assert_in_range(loads, 500, 700);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_DAEMON(a_segment_carries_its_table),
        WITH_DAEMON(one_of_many_threads_creates_each_name),
        WITH_DAEMON(the_ledger_balances_after_random_use),
        WITH_DAEMON(a_damaged_checkpoint_loads_or_leaves_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
