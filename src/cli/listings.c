/* devices, ls and ps. */
#include "base/text.h"
#include "cli/cli.h"

#include <unistd.h>

static int add_device(const carpool_device_info *device, void *rows) {
    return rows_add(rows,
                    json_pack("{ss sI sI}", "name", device->name, "capacity",
                              (json_int_t)device->capacity, "used", (json_int_t)device->used));
}

int command_devices(const arguments *arguments) {
    static const column columns[] = {{"NAME", "name", CELL_TEXT},
                                     {"CAPACITY", "capacity", CELL_SIZE},
                                     {"USED", "used", CELL_SIZE},
                                     {0}};
    json_t *rows = json_array();
    return rows_print(carpool_device_list(add_device, rows), rows, columns, arguments->json);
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

static int add_tenant(const carpool_tenant_info *tenant, void *rows) {
    if (tenant->pid == getpid() && tenant->resident == 0)
        return 0;
    return rows_add(rows,
                    json_pack("{si sI ss si sI sI sI sI}", "pid", tenant->pid, "uid",
                              (json_int_t)tenant->uid, "job", tenant->job, "priority",
                              tenant->priority, "resident", (json_int_t)tenant->resident, "shared",
                              (json_int_t)tenant->shared, "asleep", (json_int_t)tenant->asleep,
                              "preemptions", (json_int_t)tenant->preemptions));
}

int command_ps(const arguments *arguments) {
    static const column columns[] = {
        {"PID", "pid", CELL_COUNT},      {"UID", "uid", CELL_COUNT},
        {"JOB", "job", CELL_TEXT},       {"RESIDENT", "resident", CELL_SIZE},
        {"SHARED", "shared", CELL_SIZE}, {0}};
    json_t *rows = json_array();
    return rows_print(carpool_tenant_list(add_tenant, rows), rows, columns, arguments->json);
}
