#include "cli/top/frame.h"

#include "base/text.h"
#include "base/util.h"
#include "base/wait.h"
#include "cli/top/table.h"

#include <string.h>

#define LABELLED_WIDTH 24 /* below this, a bar's label is one letter */
#define SEGMENT_MARK '#'

static char letter_of(const job_view *job) {
    static const char letters[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz+";
    return letters[MIN(job->mark, sizeof letters - 2)];
}

static ink ink_of(const job_view *job) {
    return (ink)(INK_JOB + job->mark % JOB_COLOURS);
}

static void name_job(const job_view *job, table_row *row) {
    row->mark = letter_of(job);
    row->mark_ink = ink_of(job);
    text_copy(row->cells[0], TEXT_CAPACITY, job->oldest->job);
}

static void put_size(char cell[TEXT_CAPACITY], uint64_t bytes) {
    if (bytes)
        text_copy(cell, TEXT_CAPACITY, size_format(bytes).text);
}

static void put_rate(char cell[TEXT_CAPACITY], double bytes) {
    if (bytes >= 1)
        text_format(cell, TEXT_CAPACITY, "%s/s", size_format((uint64_t)MIN(bytes, 0x1p62)).text);
}

/* Each part ends where the sum so far does, so that rounding never adds up. */
typedef struct bar {
    canvas *canvas;
    int cells, filled;
    double whole, sum;
} bar;

static bar bar_begin(canvas *canvas, const char *label, double whole) {
    bool wide = canvas->width >= LABELLED_WIDTH;
    canvas_skip(canvas, wide ? 2 : 0);
    canvas_place(canvas, INK_PLAIN, wide ? label : (char[]){*label, '\0'}, wide ? 7 : 1, false);
    canvas_print(canvas, INK_PLAIN, "[");
    return (bar){canvas, MAX(canvas->width - canvas->column - 1, 0), 0, whole, 0};
}

static void bar_add(bar *bar, double amount, char mark, ink ink) {
    bar->sum += amount;
    double part = bar->whole > 0 ? MIN(bar->sum / bar->whole, 1) : 0;
    int end = (int)(part * bar->cells + 0.5);
    if (end == 0 && amount > 0) /* a device that is in use never looks empty */
        end = MIN(1, bar->cells);
    if (end <= bar->filled)
        return;
    char text[] = {mark, '\0'};
    canvas_print(bar->canvas, ink, text);
    canvas_repeat(bar->canvas, ink, bar->canvas->fills ? " " : text, end - bar->filled - 1);
    bar->filled = end;
}

static void bar_end(const bar *bar) {
    canvas *canvas = bar->canvas;
    canvas_repeat(canvas, INK_FAINT, canvas->unicode ? "·" : ".", bar->cells - bar->filled);
    canvas_print(canvas, INK_PLAIN, "]");
    canvas_end_line(canvas);
}

/* A device's shares, and their sums. */
typedef struct crowd {
    const pool_record *pool;
    const share_view *shares;
    size_t count;
    uint64_t own, intercepted;
    double busy;
    bool has_seats;
} crowd;

static crowd crowd_on(const view *view, const pool_record *pool) {
    crowd crowd = {.pool = pool};
    for (const share_view *each = view->shares; each < view->shares + view->share_count; each++) {
        if (strcmp(each->device, pool->name) != 0)
            continue;
        crowd.shares = crowd.count++ ? crowd.shares : each;
        crowd.own += each->own;
        crowd.intercepted += each->intercepted;
        crowd.busy += each->busy;
        crowd.has_seats |= each->has_seat;
    }
    return crowd;
}

/* What is in use and is no job's own is segments: those with names, and old versions. */
static uint64_t segment_bytes(const crowd *crowd) {
    return crowd->pool->device.used - MIN(crowd->own, crowd->pool->device.used);
}

static void draw_bars(canvas *canvas, const crowd *crowd) {
    const device_record *device = &crowd->pool->device;
    if (crowd->pool->has_pool || crowd->intercepted) {
        bar memory = bar_begin(canvas, "memory",
                               (double)MAX(device->capacity, device->used + crowd->intercepted));
        bar_add(&memory, (double)segment_bytes(crowd), SEGMENT_MARK, INK_SEGMENTS);
        for (size_t i = 0; i < crowd->count; i++) {
            const share_view *each = &crowd->shares[i];
            bar_add(&memory, (double)(each->own + each->intercepted), letter_of(each->job),
                    ink_of(each->job));
        }
        bar_end(&memory);
    }
    if (!crowd->has_seats)
        return;
    bar time = bar_begin(canvas, "time", MAX(crowd->busy, 1)); /* equals may run at once */
    for (size_t i = 0; i < crowd->count; i++) {
        const share_view *each = &crowd->shares[i];
        bar_add(&time, each->busy, letter_of(each->job), ink_of(each->job));
    }
    bar_end(&time);
}

static void fill_share(const void *context, size_t index, table_row *row) {
    const crowd *crowd = context;
    if (index == crowd->count) {
        row->mark = SEGMENT_MARK;
        row->mark_ink = INK_SEGMENTS;
        text_copy(row->cells[0], TEXT_CAPACITY, "(segments)");
        put_size(row->cells[1], segment_bytes(crowd));
        return;
    }
    const share_view *share = &crowd->shares[index];
    name_job(share->job, row);
    put_size(row->cells[1], share->own + share->intercepted);
    if (share->quota != NO_QUOTA)
        text_copy(row->cells[2], TEXT_CAPACITY, size_format(share->quota).text);
    put_size(row->cells[3], share->attached);
    put_size(row->cells[4], share->asleep);
    if (share->has_seat) {
        text_format(row->cells[5], TEXT_CAPACITY, "%.0f%%", share->busy * 100);
        text_format(row->cells[6], TEXT_CAPACITY, "%.0f", share->stops);
    }
}

static void draw_device(canvas *canvas, const crowd *crowd) {
    static const field fields[] = {
        {"JOB", 0, true},     {"MEMORY", 1, false}, {"QUOTA", 5, false},   {"ATTACHED", 4, false},
        {"ASLEEP", 3, false}, {"TIME", 2, false},   {"STOPS/S", 6, false}, {0}};
    const device_record *device = &crowd->pool->device;
    char text[TEXT_CAPACITY] = "no pool";
    if (crowd->pool->has_pool)
        text_format(text, sizeof text, "%s of %s", size_format(device->used).text,
                    size_format(device->capacity).text);
    if (crowd->has_seats)
        text_append(text, sizeof text, ", %.0f%% busy", MIN(crowd->busy, 1) * 100);
    if (crowd->intercepted)
        text_append(text, sizeof text, ", %s outside the pool",
                    size_format(crowd->intercepted).text);
    canvas_print(canvas, INK_STRONG, crowd->pool->name);
    canvas_skip(canvas, 2);
    canvas_paragraph(canvas, INK_PLAIN, text);
    draw_bars(canvas, crowd);
    table_draw(canvas, fields, crowd->count + (segment_bytes(crowd) > 0), fill_share, crowd);
}

static const char *state_of(const job_view *job) {
    if (job->state > STATE_ASLEEP || !job->flags)
        return tenant_state_name(job->state);
    return job->flags & TENANT_QUEUED ? "queued" : "in turn";
}

static void fill_job(const void *context, size_t index, table_row *row) {
    const job_view *job = &((const view *)context)->jobs[index];
    const tenant_record *oldest = job->oldest;
    name_job(job, row);
    text_format(row->cells[1], TEXT_CAPACITY, "%d", oldest->pid);
    if (job->processes > 1)
        text_append(row->cells[1], TEXT_CAPACITY, " +%zu", job->processes - 1);
    text_format(row->cells[2], TEXT_CAPACITY, "%u", oldest->uid);
    text_format(row->cells[3], TEXT_CAPACITY, "%d", oldest->priority);
    if (oldest->share)
        text_format(row->cells[4], TEXT_CAPACITY, "%u", oldest->share);
    if (oldest->max_share && oldest->max_share < MAX_SHARE)
        text_format(row->cells[5], TEXT_CAPACITY, "%g%%", oldest->max_share * 100.0 / MAX_SHARE);
    text_copy(row->cells[6], TEXT_CAPACITY, state_of(job));
    row->inks[6] = job->state == STATE_SILENT ? INK_WARNING : INK_PLAIN;
    put_rate(row->cells[7], job->writing);
    put_rate(row->cells[8], job->reading);
}

static void fill_group(const void *context, size_t index, table_row *row) {
    const view *view = context;
    const overview_group *entry = &view->overview.groups[view->groups[index]];
    const overview_tenant *tenant = &view->overview.tenants[entry->tenant];
    const group_record *group = &entry->record;
    name_job(&view->jobs[tenant->job], row);
    text_copy(row->cells[0], TEXT_CAPACITY, group->name);
    text_format(row->cells[1], TEXT_CAPACITY, "%d", tenant->record.pid);
    text_copy(row->cells[2], TEXT_CAPACITY, group_state_name(group->state));
    put_size(row->cells[3], group->resident);
    put_size(row->cells[4], group->asleep);
    if (group->elastics) {
        text_copy(row->cells[5], TEXT_CAPACITY, size_format(group->committed).text);
        text_copy(row->cells[6], TEXT_CAPACITY, size_format(group->minimum).text);
        text_copy(row->cells[7], TEXT_CAPACITY, size_format(group->wanted).text);
        row->inks[7] = group->wanted ? INK_WARNING : INK_PLAIN;
    }
    text_format(row->cells[8], TEXT_CAPACITY, "%llu", (unsigned long long)group->swaps);
    text_format(row->cells[9], TEXT_CAPACITY, "%.1f s", (double)group->waited / SECOND);
    double quota = overview_quota_percent(&view->overview, tenant);
    if (quota >= 0)
        text_format(row->cells[10], TEXT_CAPACITY, "%.0f%%", quota);
    if (group->outdated)
        text_format(row->cells[11], TEXT_CAPACITY, "%u", group->outdated);
    row->inks[11] = INK_WARNING;
}

static void fill_segment(const void *context, size_t index, table_row *row) {
    const overview *overview = context;
    const segment_record *segment = &overview->segments[index];
    text_copy(row->cells[0], TEXT_CAPACITY, segment->name);
    text_copy(row->cells[1], TEXT_CAPACITY, segment->name_space);
    for (size_t i = 0; i < overview->device_count; i++)
        if (strcmp(overview->devices[i].device.uuid, segment->device) == 0)
            text_copy(row->cells[2], TEXT_CAPACITY, overview->devices[i].name);
    text_copy(row->cells[3], TEXT_CAPACITY, size_format(segment->size).text);
    text_format(row->cells[4], TEXT_CAPACITY, "%llu", (unsigned long long)segment->version);
    text_format(row->cells[5], TEXT_CAPACITY, "%u", segment->attached);
}

void frame_draw(const view *view, canvas *canvas) {
    static const field jobs[] = {{"JOB", 0, true},    {"PID", 4, false},
                                 {"UID", 8, false},   {"PRIORITY", 5, false},
                                 {"SHARE", 6, false}, {"MAX", 7, false},
                                 {"STATE", 1, true},  {"WRITES", 2, false},
                                 {"READS", 3, false}, {0}};
    static const field groups[] = {{"GROUP", 0, true},
                                   {"PID", 8, false},
                                   {"STATE", 1, true},
                                   {"RESIDENT", 2, false},
                                   {"ASLEEP", 4, false},
                                   {"COMMITTED", 3, false},
                                   {"MINIMUM", 4, false},
                                   {"WANTED", 3, false},
                                   {"SWAPS", 5, false},
                                   {"WAITED", 6, false},
                                   {"QUOTA USE", 7, false},
                                   {"OUTDATED", 3, false},
                                   {0}};
    static const field segments[] = {{"SEGMENT", 0, true},
                                     {"NAMESPACE", 5, true},
                                     {"DEVICE", 2, true},
                                     {"SIZE", 1, false},
                                     {"VERSION", 4, false},
                                     {"ATTACHED", 3, false},
                                     {0}};
    const overview *overview = &view->overview;
    for (size_t i = 0; i < overview->device_count; i++) {
        crowd crowd = crowd_on(view, &overview->devices[i]);
        if (i)
            canvas_end_line(canvas);
        draw_device(canvas, &crowd);
    }
    if (overview->job_count)
        canvas_end_line(canvas);
    table_draw(canvas, jobs, overview->job_count, fill_job, view);
    if (view->group_count)
        canvas_end_line(canvas);
    table_draw(canvas, groups, view->group_count, fill_group, view);
    if (overview->segment_count)
        canvas_end_line(canvas);
    table_draw(canvas, segments, overview->segment_count, fill_segment, overview);
}

static void add_count(char *summary, uint64_t count, const char *thing) {
    text_append(summary, TEXT_CAPACITY, "%s%llu %s%s", *summary ? ", " : "",
                (unsigned long long)count, thing, count == 1 ? "" : "s");
}

void frame_summarize(const view *view, char summary[TEXT_CAPACITY]) {
    const overview *overview = &view->overview;
    double moving = 0;
    for (size_t i = 0; i < overview->job_count; i++)
        moving += view->jobs[i].writing + view->jobs[i].reading;
    *summary = '\0';
    add_count(summary, overview->job_count, "job");
    add_count(summary, overview->segment_count, "segment");
    char rate[TEXT_CAPACITY] = "";
    put_rate(rate, moving);
    if (*rate)
        text_append(summary, TEXT_CAPACITY, ", moving %s", rate);
    if (overview->daemon.restarts)
        add_count(summary, overview->daemon.restarts, "restart");
}
