/* Samples are gathered, sorted, and merged where their labels are the same, so no series appears
 * twice whatever tenants call themselves. A counter belongs to a process and not to its job: a sum
 * that fell when one process left would read as a reset. */
#include "daemon/reports/exposition.h"

#include "base/error.h"
#include "base/printout.h"
#include "base/text.h"
#include "base/wait.h"
#include "daemon/reports/census.h"

#include <event2/buffer.h>
#include <stdlib.h>
#include <string.h>

/* The name, how equal series merge, and the help. One whose name ends in _total is a counter. */
#define FAMILIES(X)                                                                                \
    X(build_info, SUM, "Always 1; the label has the daemon's version.")                            \
    X(restarts_total, SUM, "Times that a new daemon has taken over this state.")                   \
    X(jobs, SUM, "Jobs that the daemon knows.")                                                    \
    X(queued_requests, SUM, "Requests that wait for room or for a turn.")                          \
    X(device_capacity_bytes, SUM, "The size of the device's pool.")                                \
    X(device_used_bytes, SUM, "The part of the pool that is in use.")                              \
    X(device_spare_bytes, SUM, "Free memory that processes keep for reuse.")                       \
    X(device_reserved_bytes, SUM, "Free memory that the daemon holds against outsiders.")          \
    X(device_segments, SUM, "Published segments.")                                                 \
    X(device_segment_bytes, SUM, "The part of the pool that published segments use.")              \
    X(job_processes, SUM, "The job's processes, by state.")                                        \
    X(job_priority, LARGEST, "The job's priority.")                                                \
    X(job_private_bytes, SUM, "The job's resident buffers, drafts and saved copies.")              \
    X(job_intercepted_bytes, SUM, "What the job has from the vendor's allocator.")                 \
    X(job_attached_bytes, SUM, "Resident segments that the job has open.")                         \
    X(job_asleep_bytes, SUM, "The job's memory that is asleep.")                                   \
    X(job_charged_bytes, SUM, "What counts against the job's quota.")                              \
    X(job_quota_bytes, SUM, "The job's quota, where it has one.")                                  \
    X(group_state, LARGEST, "1 for the group's state, and 0 for the others.")                      \
    X(group_resident_bytes, SUM, "The group's memory that is awake.")                              \
    X(group_asleep_bytes, SUM, "The group's memory that is asleep.")                               \
    X(group_committed_bytes, SUM, "The committed pages of the group's elastic buffers.")           \
    X(group_minimum_bytes, SUM, "What its elastic buffers are guaranteed.")                        \
    X(group_wanted_bytes, SUM, "What its elastic buffers have been asked to give back.")           \
    X(group_outdated_segments, SUM, "Segments of which the group has an old version.")             \
    X(group_swaps_total, SUM, "Times that the group has gone to sleep.")                           \
    X(group_waiting_seconds_total, SUM, "Time that the group has waited for room or for a turn.")  \
    X(process_device_seconds_total, SUM, "Time for which the process has had work on the device.") \
    X(process_preemptions_total, SUM, "Times that the process's work has been stopped.")           \
    X(process_transferred_bytes_total, SUM, "Bytes that the process's own transfers have moved.")

#define FAMILY_ENUMERATOR(name, merging, help) family_##name,
typedef enum family {
    FAMILIES(FAMILY_ENUMERATOR)
} family;

#define FAMILY_ROW(name, merging, help) {"carpool_" #name, merging, help},
static const struct {
    const char *name;
    enum {
        SUM,
        LARGEST
    } merging;
    const char *help;
} families[] = {FAMILIES(FAMILY_ROW)};

/* With room for every byte of the names of a job, a group and a device to be escaped. */
typedef struct labels {
    char text[2 * (JOB_CAPACITY + GROUP_CAPACITY + UUID_CAPACITY) + 96];
} labels;

typedef struct sample {
    family family;
    double value;
    char *labels;
} sample;

typedef struct samples {
    sample *all;
    size_t count, capacity;
    bool failed;
} samples;

/* The value is printable, so it has no line's end. */
static labels with(labels set, const char *name, const char *value) {
    char *end = set.text + strlen(set.text);
    end = stpcpy(stpcpy(stpcpy(end, *set.text ? "," : ""), name), "=\"");
    for (; *value; *end++ = *value++)
        if (*value == '"' || *value == '\\')
            *end++ = '\\';
    memcpy(end, "\"", 2);
    return set;
}

static labels with_number(labels set, const char *name, long long number) {
    char text[24];
    text_format(text, sizeof text, "%lld", number);
    return with(set, name, text);
}

static void add(samples *samples, family family, const labels *set, double value) {
    if (samples->count == samples->capacity) {
        size_t capacity = 2 * samples->capacity + 64;
        sample *grown = reallocarray(samples->all, capacity, sizeof *grown);
        samples->failed |= !grown;
        if (!grown)
            return;
        samples->all = grown;
        samples->capacity = capacity;
    }
    char *copy = strdup(set->text);
    samples->failed |= !copy;
    if (copy)
        samples->all[samples->count++] = (sample){family, value, copy};
}

static void add_pool(samples *samples, const pool_record *pool) {
    labels set = with(with((labels){0}, "device", pool->name), "uuid", pool->device.uuid);
    add(samples, family_device_capacity_bytes, &set, (double)pool->device.capacity);
    add(samples, family_device_used_bytes, &set, (double)pool->device.used);
    add(samples, family_device_spare_bytes, &set, (double)pool->device.spare);
    add(samples, family_device_reserved_bytes, &set, (double)pool->device.reserved);
    add(samples, family_device_segments, &set, (double)pool->segments);
    add(samples, family_device_segment_bytes, &set, (double)pool->segment_bytes);
}

/* What is the job's own is in each of its tenants' stakes, and is taken from the `first`. */
static void add_stake(samples *samples, labels job, pid_t pid, const stake_record *stake,
                      bool first) {
    labels set = with(job, "device", stake->device);
    add(samples, family_job_private_bytes, &set, (double)stake->own);
    add(samples, family_job_intercepted_bytes, &set, (double)stake->intercepted);
    add(samples, family_job_attached_bytes, &set, (double)stake->attached);
    add(samples, family_job_asleep_bytes, &set, (double)stake->asleep);
    add(samples, family_job_charged_bytes, &set,
        (double)(stake->intercepted + (first ? stake->charged : 0)));
    if (first && stake->quota != NO_QUOTA)
        add(samples, family_job_quota_bytes, &set, (double)stake->quota);
    if (!stake->has_seat)
        return;
    set = with_number(set, "pid", pid);
    add(samples, family_process_device_seconds_total, &set, (double)stake->time / SECOND);
    add(samples, family_process_preemptions_total, &set, (double)stake->preemptions);
}

static void add_group(samples *samples, labels process, const group_record *group) {
    labels set = with(process, "group", group->name);
    add(samples, family_group_resident_bytes, &set, (double)group->resident);
    add(samples, family_group_asleep_bytes, &set, (double)group->asleep);
    if (group->elastics) {
        add(samples, family_group_committed_bytes, &set, (double)group->committed);
        add(samples, family_group_minimum_bytes, &set, (double)group->minimum);
        add(samples, family_group_wanted_bytes, &set, (double)group->wanted);
    }
    add(samples, family_group_outdated_segments, &set, group->outdated);
    add(samples, family_group_swaps_total, &set, (double)group->swaps);
    add(samples, family_group_waiting_seconds_total, &set, (double)group->waited / SECOND);
    for (uint32_t state = 0; state < GROUP_STATES; state++) {
        labels in_state = with(set, "state", group_state_name(state));
        add(samples, family_group_state, &in_state, state == group->state);
    }
}

static bool is_first_on_device(const stake_record *from, const stake_record *stake) {
    while (from < stake && strcmp(from->device, stake->device) != 0)
        from++;
    return from == stake;
}

/* Prometheus keeps the label "job" for itself. */
static void add_tenant(samples *samples, const overview_tenant *tenant,
                       const stake_record *stakes_of_job) {
    const tenant_record *record = &tenant->record;
    labels job = with_number(with((labels){0}, "job_name", record->job), "uid", record->uid);
    labels set = with(job, "state", tenant_state_name(record->state));
    add(samples, family_job_processes, &set, 1);
    add(samples, family_job_priority, &job, record->priority);
    labels process = with_number(job, "pid", record->pid);
    set = with(process, "direction", "write");
    add(samples, family_process_transferred_bytes_total, &set, (double)record->written);
    set = with(process, "direction", "read");
    add(samples, family_process_transferred_bytes_total, &set, (double)record->read);
    for (size_t i = 0; i < tenant->group_count; i++)
        if (tenant->groups[i].record.is_notable)
            add_group(samples, process, &tenant->groups[i].record);
    for (const stake_record *each = tenant->stakes; each < tenant->stakes + tenant->stake_count;
         each++)
        add_stake(samples, job, record->pid, each, is_first_on_device(stakes_of_job, each));
}

static void gather(const overview *overview, samples *samples) {
    labels none = {0}, version = with(none, "version", CARPOOL_VERSION);
    add(samples, family_build_info, &version, 1);
    add(samples, family_restarts_total, &none, (double)overview->daemon.restarts);
    add(samples, family_jobs, &none, (double)overview->job_count);
    add(samples, family_queued_requests, &none, (double)overview->daemon.requests);
    for (size_t i = 0; i < overview->device_count; i++)
        if (overview->devices[i].has_pool)
            add_pool(samples, &overview->devices[i]);
    for (size_t i = 0, first = 0; i < overview->tenant_count; i++) {
        first = overview->tenants[first].job == overview->tenants[i].job ? first : i;
        add_tenant(samples, &overview->tenants[i], overview->tenants[first].stakes);
    }
}

static int compare_samples(const void *left, const void *right) {
    const sample *a = left, *b = right;
    return a->family != b->family ? (int)a->family - (int)b->family : strcmp(a->labels, b->labels);
}

static bool print_heading(size_t family, struct evbuffer *out) {
    const char *name = families[family].name;
    return evbuffer_add_printf(out, "# HELP %s %s\n# TYPE %s %s\n", name, families[family].help,
                               name, text_ends_with(name, "_total") ? "counter" : "gauge") >= 0;
}

/* A family with no samples has its heading all the same. */
static bool print_samples(sample *all, size_t count, struct evbuffer *out) {
    qsort(all, count, sizeof *all, compare_samples);
    bool printed = true;
    size_t headed = 0;
    for (const sample *each = all, *next = all; each < all + count && printed; each = next) {
        double value = each->value;
        for (next = each + 1; next < all + count && compare_samples(each, next) == 0; next++)
            value = families[each->family].merging == SUM ? value + next->value
                                                          : MAX(value, next->value);
        while (headed <= each->family)
            printed &= print_heading(headed++, out);
        printed &= evbuffer_add_printf(out, *each->labels ? "%s{%s} %.16g\n" : "%s%s %.16g\n",
                                       families[each->family].name, each->labels, value) >= 0;
    }
    while (headed < COUNT_OF(families))
        printed &= print_heading(headed++, out);
    return printed;
}

static int take_overview(const state *state, overview *taken) {
    printout census;
    bool written = printout_open(&census) && census_write(state, NULL, census.out) >= 0;
    char *bytes = printout_finish(&census, written);
    int status = bytes ? overview_parse(bytes, census.size, taken) : fail_no_memory();
    free(bytes);
    return status;
}

int exposition_write(const state *state, struct evbuffer *out) {
    overview overview = {0};
    samples samples = {0};
    int status = take_overview(state, &overview);
    if (status == 0)
        gather(&overview, &samples);
    if (status == 0 &&
        (samples.failed || !samples.all || !print_samples(samples.all, samples.count, out)))
        status = fail_no_memory();
    for (size_t i = 0; i < samples.count; i++)
        free(samples.all[i].labels);
    free(samples.all);
    overview_clear(&overview);
    return status;
}
