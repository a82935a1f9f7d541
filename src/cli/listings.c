/* devices, ls and ps. */
#include "base/text.h"
#include "cli/cli.h"

#include <unistd.h>

static int add_device(const carpool_device_info *device, void *rows) {
    char problem[DEVICE_PROBLEM_CAPACITY];
    text_copy(problem, sizeof problem, device->problem ? device->problem : "");
    text_make_printable(problem);
    return rows_add(rows, json_pack("{ss sI sI sI sI ss ss?}", "name", device->name, "capacity",
                                    (json_int_t)device->capacity, "used", (json_int_t)device->used,
                                    "spare", (json_int_t)device->spare, "reserved",
                                    (json_int_t)device->reserved, "model", device->model, "problem",
                                    device->problem ? problem : NULL));
}

/* In the table, a problem stands in for the numbers and the model. */
static void show_problems(json_t *rows) {
    size_t index = 0;
    json_t *row = NULL;
    json_array_foreach(rows, index, row) {
        if (json_is_null(json_object_get(row, "problem")))
            continue;
        json_object_set(row, "model", json_object_get(row, "problem"));
        json_object_del(row, "capacity");
        json_object_del(row, "used");
        json_object_del(row, "reserved");
    }
}

int command_devices(const arguments *arguments) {
    static const column columns[] = {
        {"NAME", "name", CELL_TEXT},  {"CAPACITY", "capacity", CELL_SIZE},
        {"USED", "used", CELL_SIZE},  {"RESERVED", "reserved", CELL_SIZE},
        {"NOTE", "model", CELL_TEXT}, {0}};
    json_t *rows = json_array();
    int status = carpool_device_list(add_device, rows);
    if (!arguments->json)
        show_problems(rows);
    return rows_print(status, rows, columns, arguments->json);
}

static int add_segment(const carpool_segment_info *segment, void *rows) {
    char mode[8];
    text_format(mode, sizeof mode, "%04o", segment->mode);
    return rows_add(rows, json_pack("{ss ss ss sI sI sI sb sI ss}", "name", segment->name,
                                    "namespace", segment->name_space, "device", segment->device,
                                    "size", (json_int_t)segment->size, "version",
                                    (json_int_t)segment->version, "attached",
                                    (json_int_t)segment->attached, "writable", segment->writable,
                                    "owner", (json_int_t)segment->owner, "mode", mode));
}

int command_ls(const arguments *arguments) {
    static const column columns[] = {
        {"NAMESPACE", "namespace", CELL_TEXT}, {"NAME", "name", CELL_TEXT},
        {"DEVICE", "device", CELL_TEXT},       {"SIZE", "size", CELL_SIZE},
        {"VERSION", "version", CELL_COUNT},    {"ATTACHED", "attached", CELL_COUNT},
        {"WRITABLE", "writable", CELL_FLAG},   {"OWNER", "owner", CELL_COUNT},
        {"MODE", "mode", CELL_TEXT},           {0}};
    json_t *rows = json_array();
    return rows_print(carpool_segment_list(arguments->all, add_segment, rows), rows,
                      columns + !arguments->all, arguments->json);
}

static json_t *real_unless(bool absent, double value) {
    return absent ? json_null() : json_real(value);
}

static int add_tenant(const carpool_tenant_info *tenant, void *rows) {
    if (tenant->pid == getpid() && tenant->resident == 0)
        return 0;
    return rows_add(
        rows,
        json_pack("{si sI ss si so so ss sI sI sI sI sf sI ss? ss?}", "pid", tenant->pid, "uid",
                  (json_int_t)tenant->uid, "job", tenant->job, "priority", tenant->priority,
                  "share", tenant->share ? json_integer(tenant->share) : json_null(), "max_share",
                  real_unless(tenant->max_share == 100, tenant->max_share), "state", tenant->state,
                  "resident", (json_int_t)tenant->resident, "shared", (json_int_t)tenant->shared,
                  "asleep", (json_int_t)tenant->asleep, "saved", (json_int_t)tenant->saved,
                  "device_time", tenant->device_time, "preemptions",
                  (json_int_t)tenant->preemptions, "level", tenant->level, "reason",
                  tenant->reason));
}

/* In the table, a process whose commands are not seen has no figures for them. */
static void hide_unseen(json_t *rows) {
    size_t index = 0;
    json_t *row = NULL;
    json_array_foreach(rows, index, row) {
        if (!json_is_null(json_object_get(row, "level")))
            continue;
        json_object_del(row, "device_time");
        json_object_del(row, "preemptions");
    }
}

int command_ps(const arguments *arguments) {
    static const column columns[] = {{"PID", "pid", CELL_COUNT},
                                     {"UID", "uid", CELL_COUNT},
                                     {"JOB", "job", CELL_TEXT},
                                     {"PRIORITY", "priority", CELL_COUNT},
                                     {"SHARE?", "share", CELL_COUNT},
                                     {"MAX?", "max_share", CELL_PERCENT},
                                     {"STATE", "state", CELL_TEXT},
                                     {"RESIDENT", "resident", CELL_SIZE},
                                     {"SHARED", "shared", CELL_SIZE},
                                     {"ASLEEP", "asleep", CELL_SIZE},
                                     {"SAVED", "saved", CELL_SIZE},
                                     {"TIME?", "device_time", CELL_SECONDS},
                                     {"PREEMPTIONS?", "preemptions", CELL_COUNT},
                                     {"LEVEL?", "level", CELL_TEXT},
                                     {"REASON?", "reason", CELL_TEXT},
                                     {0}};
    json_t *rows = json_array();
    int status = carpool_tenant_list(add_tenant, rows);
    if (!arguments->json)
        hide_unseen(rows);
    return rows_print(status, rows, columns, arguments->json);
}
