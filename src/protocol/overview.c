#include "protocol/overview.h"

#include "base/error.h"
#include "base/file.h"
#include "base/fork.h"
#include "base/text.h"
#include "base/util.h"

#include <stdlib.h>
#include <string.h>

#define TIDY(text) ((text)[sizeof(text) - 1] = '\0', text_make_printable(text))

typedef struct part {
    uint32_t kind, size;
} part;

void overview_write(FILE *out, overview_part kind, const void *record, size_t size) {
    fwrite(&(part){kind, (uint32_t)size}, sizeof(part), 1, out);
    if (size)
        fwrite(record, size, 1, out);
}

/* Gives the next part's record and steps over it, or gives NULL. */
static const char *next_part(const char *bytes, size_t size, size_t *at, part *found) {
    if (!range_fits(*at, sizeof *found, size))
        return NULL;
    memcpy(found, bytes + *at, sizeof *found);
    size_t start = *at + sizeof *found;
    if (!range_fits(start, found->size, size))
        return NULL;
    *at = start + found->size;
    return bytes + start;
}

static void take_part(overview *into, part part, const char *record) {
    if (part.kind == PART_DAEMON) {
        memcpy(&into->daemon, record, MIN(part.size, sizeof into->daemon));
    } else if (part.kind == PART_DEVICE) {
        pool_record *pool = &into->devices[into->device_count++];
        memcpy(pool, record, MIN(part.size, sizeof *pool));
        TIDY(pool->name);
        TIDY(pool->device.uuid);
        TIDY(pool->device.problem);
    } else if (part.kind == PART_JOB) {
        into->job_count++;
    } else if (part.kind == PART_TENANT && into->job_count) {
        overview_tenant *tenant = &into->tenants[into->tenant_count++];
        *tenant = (overview_tenant){.job = into->job_count - 1,
                                    .stakes = &into->stakes[into->stake_count]};
        memcpy(&tenant->record, record, MIN(part.size, sizeof tenant->record));
        TIDY(tenant->record.job);
        TIDY(tenant->record.reason);
    } else if (part.kind == PART_STAKE && into->tenant_count) {
        stake_record *stake = &into->stakes[into->stake_count++];
        memcpy(stake, record, MIN(part.size, sizeof *stake));
        TIDY(stake->device);
        into->tenants[into->tenant_count - 1].stake_count++;
    } else if (part.kind == PART_SEGMENT) {
        segment_record *segment = &into->segments[into->segment_count++];
        memcpy(segment, record, MIN(part.size, sizeof *segment));
        TIDY(segment->device);
        TIDY(segment->name_space);
        TIDY(segment->name);
    }
}

int overview_parse(const char *bytes, size_t size, overview *parsed) {
    size_t counts[PART_SEGMENT + 1] = {0}, at = 0;
    part part;
    *parsed = (overview){0};
    while (next_part(bytes, size, &at, &part))
        counts[part.kind < COUNT_OF(counts) ? part.kind : 0]++;
    if (at != size)
        return fail(EPROTO, "the daemon's overview is cut short");
    parsed->devices = calloc(counts[PART_DEVICE] + 1, sizeof *parsed->devices);
    parsed->tenants = calloc(counts[PART_TENANT] + 1, sizeof *parsed->tenants);
    parsed->stakes = calloc(counts[PART_STAKE] + 1, sizeof *parsed->stakes);
    parsed->segments = calloc(counts[PART_SEGMENT] + 1, sizeof *parsed->segments);
    if (!parsed->devices || !parsed->tenants || !parsed->stakes || !parsed->segments) {
        overview_clear(parsed);
        return fail_no_memory();
    }
    at = 0;
    for (const char *record = NULL; (record = next_part(bytes, size, &at, &part));)
        take_part(parsed, part, record);
    return 0;
}

int overview_read(int fd, overview *parsed) {
    void *bytes = NULL;
    size_t size = 0;
    *parsed = (overview){0};
    int status = fd < 0 ? fd : blob_read(fd, &bytes, &size);
    fd_close(&fd);
    if (status == 0)
        status = overview_parse(bytes, size, parsed);
    free(bytes);
    return status;
}

void overview_clear(overview *overview) {
    free(overview->devices);
    free(overview->tenants);
    free(overview->stakes);
    free(overview->segments);
    *overview = (struct overview){0};
}
