/* The witness has a segment, an attachment, a buffer, and a group that takes turns. After each
 * fault all of that must be whole, the pool must hold nothing else, and doctor must find no
 * problem. */
#include "client/service.h"
#include "sweep.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static carpool_segment *attachment;
static carpool_buffer *fixed, *sleeper;
static carpool_group *group;
static uint64_t usual;

static int add_used(const carpool_device_info *info, void *used) {
    *(uint64_t *)used += strcmp(info->name, device) == 0 ? info->used : 0;
    return 0;
}

static int count_others(const carpool_tenant_info *tenant, void *count) {
    *(int *)count += tenant->pid != getpid() || tenant->priority != -3;
    return 0;
}

void witness_begin(void) {
    carpool_turn *turn = NULL;
    STEP(carpool_job_set_priority(NULL, -3));
    publish("kept", 1);
    STEP(carpool_segment_open("kept", NULL, &attachment));
    carpool_buffer_options options = {sizeof options, .device = device};
    STEP(carpool_buffer_alloc(UNIT, &options, &fixed));
    STEP(carpool_group_create("witness", NULL, &group));
    STEP(carpool_turn_begin(options.group = group, 10, NULL, &turn));
    options.on_sleep = CARPOOL_CONSTANT;
    STEP(carpool_buffer_alloc(2 * UNIT, &options, &sleeper));
    mark(carpool_buffer_address(fixed), UNIT, 3);
    mark(carpool_buffer_address(sleeper), 2 * UNIT, 4);
    carpool_turn_close(turn);
    STEP(carpool_device_list(add_used, &usual));
}

/* What the operation may have published is there whole, or not at all. */
static void check_memory(void) {
    carpool_segment *segment = NULL;
    int status = carpool_segment_open("swept", NULL, &segment);
    CHECK(status == -ENOENT || (status == 0 && is_whole(segment)));
    CHECK(status != 0 || carpool_segment_remove("swept", NULL) == 0);
    carpool_segment_close(segment);
    STEP(carpool_segment_open("kept", NULL, &segment));
    CHECK(is_whole(segment) && is_whole(attachment));
    carpool_segment_close(segment);
    carpool_turn *turn = NULL;
    STEP(carpool_turn_begin(group, 20, NULL, &turn));
    CHECK(is_marked(carpool_buffer_address(sleeper), 2 * UNIT, 4));
    CHECK(is_marked(carpool_buffer_address(fixed), UNIT, 3));
    carpool_turn_close(turn);
}

bool witness_check(bool last_chance) {
    int others = 0;
    uint64_t used = 0;
    examination found = {0};
    STEP(carpool_tenant_list(count_others, &others));
    if (others && !last_chance)
        return false;
    check_memory();
    STEP(carpool_device_list(add_used, &used));
    STEP(carpool_private_examine(&found));
    bool good = !others && used == usual && !*found.problems;
    if (!good && last_chance)
        fprintf(stderr, "%d other tenants; %llu bytes used, not %llu; problems: %s\n", others,
                (unsigned long long)used, (unsigned long long)usual, found.problems);
    free(found.problems);
    return good;
}
