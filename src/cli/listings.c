/* devices, ls and ps. */
#include "base/text.h"
#include "cli/cli.h"
#include "protocol/board.h"
#include "protocol/overview.h"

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

/* As 'carpool set --memory' was given it: the quota on each device, and then those on single ones.
 */
static json_t *describe_quota(const tenant_record *tenant, const stake_record *stakes,
                              size_t count) {
    char text[256] = "";
    if (tenant->quota_unit == QUOTA_BYTES)
        text_copy(text, sizeof text, size_format(tenant->quota_value).text);
    if (tenant->quota_unit == QUOTA_BILLIONTHS)
        text_format(text, sizeof text, "%g%%", (double)tenant->quota_value / 1e7);
    for (const stake_record *each = stakes; each < stakes + count; each++)
        if (each->has_own_quota && (*text || each->quota != NO_QUOTA))
            text_append(text, sizeof text, "%s%s=%s", *text ? ", " : "", each->device,
                        each->quota == NO_QUOTA ? "none" : size_format(each->quota).text);
    text_make_printable(text);
    return *text ? json_string(text) : json_null();
}

static json_t *quotas_by_device(const stake_record *stakes, size_t count) {
    json_t *quotas = json_object();
    for (const stake_record *each = stakes; each < stakes + count; each++)
        if (each->quota != NO_QUOTA)
            json_object_set_new(quotas, each->device,
                                json_integer((json_int_t)MIN(each->quota, INT64_MAX)));
    return quotas;
}

static json_t *quota_use_by_device(const overview *overview, const overview_tenant *tenant) {
    json_t *use = json_object();
    for (const stake_record *each = tenant->stakes; each < tenant->stakes + tenant->stake_count;
         each++)
        if (each->quota != NO_QUOTA)
            json_object_set_new(
                use, each->device,
                json_integer((json_int_t)overview_quota_used(overview, tenant, each->device)));
    return use;
}

static json_t *describe_group(const group_record *group) {
    return json_pack("{ss si ss sI sI sI sI sf sI sI sI sI}", "name", group->name, "priority",
                     group->priority, "state", group_state_name(group->state), "resident",
                     (json_int_t)group->resident, "shared", (json_int_t)group->shared, "asleep",
                     (json_int_t)group->asleep, "swaps", (json_int_t)group->swaps, "waited",
                     (double)group->waited / SECOND, "outdated", (json_int_t)group->outdated,
                     "committed", (json_int_t)group->committed, "minimum",
                     (json_int_t)group->minimum, "wanted", (json_int_t)group->wanted);
}

static json_t *describe_groups(const overview_tenant *tenant) {
    json_t *groups = json_array();
    for (size_t i = tenant->group_count; i > 0; i--)
        json_array_append_new(groups, describe_group(&tenant->groups[i - 1].record));
    return groups;
}

static int add_tenant(const overview *overview, const overview_tenant *entry, json_t *rows) {
    double quota_use = overview_quota_percent(overview, entry);
    const tenant_record *tenant = &entry->record;
    bool capped = tenant->max_share && tenant->max_share < MAX_SHARE;
    return rows_add(
        rows,
        json_pack(
            "{si sI ss si so so so so ss sI sI sI sI sf sI ss? ss? so so so}", "pid", tenant->pid,
            "uid", (json_int_t)tenant->uid, "job", tenant->job, "priority", tenant->priority,
            "share", tenant->share ? json_integer(tenant->share) : json_null(), "max_share",
            capped ? json_real(tenant->max_share * 100.0 / MAX_SHARE) : json_null(), "quota",
            describe_quota(tenant, entry->stakes, entry->stake_count), "quotas",
            quotas_by_device(entry->stakes, entry->stake_count), "state",
            tenant_state_name(tenant->state), "resident", (json_int_t)tenant->resident, "shared",
            (json_int_t)tenant->shared, "asleep", (json_int_t)tenant->asleep, "saved",
            (json_int_t)tenant->saved, "device_time", (double)tenant->time / SECOND, "preemptions",
            (json_int_t)tenant->preemptions, "level",
            tenant->level ? level_name(tenant->level) : NULL, "reason",
            *tenant->reason ? tenant->reason : NULL, "quota_used",
            quota_use_by_device(overview, entry), "quota_percent",
            quota_use < 0 ? json_null() : json_real((double)(int64_t)(MIN(quota_use, 1e9) + 0.5)),
            "groups", describe_groups(entry)));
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

/* A second table, if there is anything for it. */
static int print_groups(const overview *overview) {
    static const column columns[] = {{"PID", "pid", CELL_COUNT},
                                     {"GROUP", "name", CELL_TEXT},
                                     {"PRIORITY", "priority", CELL_COUNT},
                                     {"STATE", "state", CELL_TEXT},
                                     {"RESIDENT", "resident", CELL_SIZE},
                                     {"SHARED", "shared", CELL_SIZE},
                                     {"ASLEEP", "asleep", CELL_SIZE},
                                     {"COMMITTED?", "committed", CELL_SIZE},
                                     {"MINIMUM?", "minimum", CELL_SIZE},
                                     {"WANTED?", "wanted", CELL_SIZE},
                                     {"SWAPS", "swaps", CELL_COUNT},
                                     {"WAITED", "waited", CELL_SECONDS},
                                     {"OUTDATED?", "outdated", CELL_COUNT},
                                     {0}};
    json_t *rows = json_array();
    int status = 0;
    for (size_t i = 0; i < overview->group_count && status == 0; i++) {
        const overview_group *group = &overview->groups[i];
        if (!group->record.is_notable)
            continue;
        json_t *row = describe_group(&group->record);
        json_object_set_new(row, "pid", json_integer(overview->tenants[group->tenant].record.pid));
        if (!group->record.waited)
            json_object_del(row, "waited");
        if (!group->record.outdated)
            json_object_del(row, "outdated");
        if (!group->record.elastics) {
            json_object_del(row, "committed");
            json_object_del(row, "minimum");
            json_object_del(row, "wanted");
        }
        status = rows_add(rows, row);
    }
    if (!json_array_size(rows)) {
        json_decref(rows);
        return status;
    }
    putchar('\n');
    return rows_print(status, rows, columns, false);
}

int command_ps(const arguments *arguments) {
    static const column columns[] = {{"PID", "pid", CELL_COUNT},
                                     {"UID", "uid", CELL_COUNT},
                                     {"JOB", "job", CELL_TEXT},
                                     {"PRIORITY", "priority", CELL_COUNT},
                                     {"SHARE?", "share", CELL_COUNT},
                                     {"MAX?", "max_share", CELL_PERCENT},
                                     {"QUOTA?", "quota", CELL_TEXT},
                                     {"USE?", "quota_percent", CELL_PERCENT},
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
    if (arguments->kernels)
        return command_ps_kernels(arguments);
    json_t *rows = json_array();
    overview overview;
    int status = overview_read(carpool_private_overview(false, 0), &overview);
    for (size_t i = 0; i < overview.tenant_count && status == 0; i++)
        status = add_tenant(&overview, &overview.tenants[i], rows);
    if (!arguments->json)
        hide_unseen(rows);
    status = rows_print(status, rows, columns, arguments->json);
    if (status == 0 && !arguments->json)
        status = print_groups(&overview);
    overview_clear(&overview);
    return status;
}
