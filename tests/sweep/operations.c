/* The operations that are swept. Each checks its own results. */
#include "client/service.h"
#include "sweep.h"

#include "base/private.h"
#include "loader/loader.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define OPTIONS(type, ...) (&(type){.struct_size = sizeof(type), __VA_ARGS__})

void mark(void *address, uint64_t size, uint64_t value) {
    STEP(carpool_memory_copy(device, address, &value, 8));
    STEP(carpool_memory_copy(device, (char *)address + size - 8, &value, 8));
}

bool is_marked(const void *address, uint64_t size, uint64_t value) {
    uint64_t first = ~value, last = ~value;
    STEP(carpool_memory_copy(device, &first, address, 8));
    STEP(carpool_memory_copy(device, &last, (const char *)address + size - 8, 8));
    return first == value && last == value;
}

void publish(const char *name, uint64_t version) {
    carpool_segment *draft = NULL;
    STEP(carpool_segment_create(
        name, SMALL, OPTIONS(carpool_segment_options, .device = device, .replace = version > 1),
        &draft));
    CHECK(is_marked(carpool_segment_address(draft), SMALL, 0));
    mark(carpool_segment_address(draft), SMALL, version);
    STEP(carpool_segment_add_tensor(draft, OPTIONS(carpool_tensor, .name = "t", .dtype = "U8",
                                                   .dimensions = 1, .shape = &(int64_t){SMALL})));
    STEP(carpool_segment_publish(draft, false));
    CHECK(carpool_segment_describe(draft)->version == version);
    carpool_segment_close(draft);
}

bool is_whole(const carpool_segment *segment) {
    return carpool_segment_find_tensor(segment, "t") &&
           is_marked(carpool_segment_address(segment), SMALL,
                     carpool_segment_describe(segment)->version);
}

static carpool_buffer *allocate(carpool_group *group, uint64_t size) {
    carpool_buffer *buffer = NULL;
    STEP(carpool_buffer_alloc(
        size, OPTIONS(carpool_buffer_options, .device = device, .group = group), &buffer));
    CHECK(is_marked(carpool_buffer_address(buffer), size, 0));
    mark(carpool_buffer_address(buffer), size, 7);
    return buffer;
}

/* Its steps include the first connection. */
static void run_alloc(void) {
    arm();
    carpool_buffer_close(allocate(NULL, SMALL));
}

static void run_publish(void) {
    arm();
    publish("swept", 1);
}

static carpool_segment *open_swept(carpool_group *group) {
    carpool_segment *segment = NULL;
    STEP(carpool_segment_open(
        "swept", OPTIONS(carpool_segment_options, .group = group, .sleeps = group), &segment));
    CHECK(is_whole(segment));
    return segment;
}

static void run_open_and_remove(void) {
    publish("swept", 1);
    arm();
    carpool_segment *segment = open_swept(NULL), *none = NULL;
    STEP(carpool_segment_remove("swept", NULL));
    CHECK(is_whole(segment));
    carpool_segment_close(segment);
    disarm();
    CHECK(carpool_segment_open("swept", NULL, &none) == -ENOENT);
}

static void run_replace(void) {
    publish("swept", 1);
    carpool_segment *segment = open_swept(NULL);
    arm();
    publish("swept", 2);
    CHECK(is_whole(segment));
    STEP(carpool_segment_refresh(segment, 0));
    CHECK(is_whole(segment) && carpool_segment_describe(segment)->version == 2);
    carpool_segment_close(segment);
}

/* The segment sleeps too, and the large buffer then drives it off the device. */
static void run_sleep(void) {
    carpool_group *group = NULL;
    STEP(carpool_group_create("swept", NULL, &group));
    publish("swept", 1);
    carpool_segment *segment = open_swept(group);
    carpool_buffer *buffer = allocate(group, SMALL);
    arm();
    STEP(carpool_group_sleep(group, 10, NULL));
    CHECK(carpool_buffer_asleep(buffer));
    CHECK(carpool_segment_asleep(segment));
    carpool_buffer_close(allocate(NULL, 2 * UNIT));
    STEP(carpool_group_wake(group, 10, NULL));
    CHECK(is_marked(carpool_buffer_address(buffer), SMALL, 7) && is_whole(segment));
    disarm();
    carpool_buffer_close(buffer);
    carpool_segment_close(segment);
    carpool_group_close(group);
}

/* The witness must sleep to make room. */
static void run_turn(void) {
    carpool_group *group = NULL;
    carpool_turn *turn = NULL;
    arm();
    STEP(carpool_group_create("swept", NULL, &group));
    STEP(carpool_turn_begin(group, 20, NULL, &turn));
    carpool_buffer *buffer = allocate(group, 3 * UNIT);
    carpool_turn_close(turn);
    carpool_buffer_close(buffer);
    carpool_group_close(group);
}

/* The witness must sleep for the last page. */
static void run_elastic(void) {
    carpool_group *group = NULL;
    carpool_turn *turn = NULL;
    carpool_buffer *buffer = NULL;
    STEP(carpool_group_create("swept", NULL, &group));
    STEP(carpool_turn_begin(group, 20, NULL, &turn));
    arm();
    STEP(carpool_elastic_create(
        4 * UNIT,
        OPTIONS(carpool_elastic_options, .device = device, .group = group, .minimum = UNIT),
        &buffer));
    char *last = (char *)carpool_buffer_address(buffer) + 3 * UNIT;
    STEP(carpool_elastic_commit(buffer, (carpool_range[]){{0, 2 * UNIT}, {3 * UNIT, 1}}, 2, NULL));
    CHECK(carpool_elastic_committed(buffer) == 3 * UNIT);
    mark(last, SMALL, 7);
    STEP(carpool_elastic_decommit(buffer, &(carpool_range){0, 2 * UNIT}, 1, 10));
    carpool_turn_close(turn);
    STEP(carpool_group_sleep(group, 10, NULL));
    STEP(carpool_group_wake(group, 10, NULL));
    disarm();
    CHECK(is_marked(last, SMALL, 7) && is_marked(carpool_buffer_address(buffer), 3 * UNIT, 0));
    CHECK(carpool_elastic_committed(buffer) == UNIT);
    carpool_buffer_close(buffer);
    carpool_group_close(group);
}

static int find_own_priority(const carpool_tenant_info *tenant, void *priority) {
    if (tenant->pid == getpid())
        *(int *)priority = tenant->priority;
    return 0;
}

static void run_job(void) {
    int board = -1, bell = -1, priority = 0;
    arm();
    STEP(carpool_job_set_priority(NULL, 5));
    STEP(carpool_private_take_seat("opencl-swept", false, &board, &bell, &(uint32_t){0}));
    STEP(carpool_tenant_list(find_own_priority, &priority));
    disarm();
    CHECK(priority == 5 && close(board) == 0 && close(bell) == 0);
}

static int write_once(carpool_engine *engine, const char *address, carpool_region *mine) {
    carpool_peer *peer = NULL;
    carpool_remote *theirs = NULL;
    carpool_request *request = NULL;
    int status = carpool_peer_connect(engine, address, NULL, &peer);
    if (status == 0)
        status = carpool_remote_open(peer, "kv", 10, &theirs);
    if (status == 0)
        status =
            carpool_peer_write(peer, mine, theirs, &(carpool_span){0, 0, SMALL}, 1, NULL, &request);
    if (status == 0)
        status = carpool_request_wait(request, 20);
    carpool_request_close(request);
    carpool_remote_close(theirs);
    carpool_peer_close(peer);
    return status;
}

static void run_transfer(void) {
    carpool_engine *engines[2] = {0};
    carpool_region *regions[2] = {0};
    carpool_buffer *buffers[] = {allocate(NULL, UNIT), allocate(NULL, UNIT)};
    mark(carpool_buffer_address(buffers[0]), SMALL, 9);
    arm();
    for (int i = 0; i < 2; i++) {
        STEP(carpool_engine_create(OPTIONS(carpool_engine_options, .threads = 1), &engines[i]));
        STEP(carpool_region_register(
            engines[i], carpool_buffer_address(buffers[i]), UNIT,
            OPTIONS(carpool_region_options, .name = "kv", .access = CARPOOL_READ_WRITE),
            &regions[i]));
    }
    STEP(write_once(engines[0], carpool_engine_address(engines[1]), regions[0]));
    CHECK(is_marked(carpool_buffer_address(buffers[1]), SMALL, 9));
    disarm();
    for (int i = 0; i < 2; i++) {
        CHECK(carpool_region_close(regions[i]) == 0 && carpool_engine_close(engines[i]) == 0);
        carpool_buffer_close(buffers[i]);
    }
}

/* The file is "model", in the working folder. */
static void run_load(void) {
    carpool_segment *segment = NULL;
    arm();
    STEP(loader_load("swept", "model", OPTIONS(carpool_segment_options, .device = device), false,
                     &segment, &(bool){0}));
    CHECK(is_whole(segment));
    carpool_segment_close(segment);
}

/* The steps include the next daemon's start, and the tenants' return. */
static void run_restart(void) {
    publish("swept", 1);
    carpool_buffer *buffer = allocate(NULL, SMALL);
    arm();
    STEP(carpool_private_restart_daemon(false));
    carpool_segment_close(open_swept(NULL));
    STEP(carpool_segment_remove("swept", NULL));
    carpool_buffer_close(buffer);
}

/* Its steps are the sweep's own, which every other operation has too. */
static void run_nothing(void) {
    arm();
}

const operation operations[] = {{"nothing", run_nothing},
                                {"alloc", run_alloc},
                                {"publish", run_publish},
                                {"open", run_open_and_remove},
                                {"replace", run_replace},
                                {"sleep", run_sleep},
                                {"turn", run_turn},
                                {"job", run_job},
                                {"transfer", run_transfer},
                                {"load", run_load},
                                {"restart", run_restart},
                                {"elastic", run_elastic},
                                {0}};
