/* Listings go out as blobs: one message whatever their size, so a slow reader holds nobody up. */
#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "daemon/scheduler.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct listing {
    const exchange *exchange;
    FILE *out;
} listing;

static int serve(exchange *exchange, size_t record_size, void (*fill)(listing *)) {
    char *bytes = NULL;
    size_t size = 0;
    listing listing = {exchange, open_memstream(&bytes, &size)};
    if (!listing.out)
        return fail_no_memory();
    fill(&listing);
    bool failed = ferror(listing.out);
    failed |= fclose(listing.out) != 0;
    int fd = failed ? fail_no_memory() : blob_create(bytes, size);
    free(bytes);
    fd_list_add(&exchange->reply_fds, fd);
    exchange->reply.record_size = (uint32_t)record_size;
    return fd < 0 ? fail_while(fd, "in the daemon") : 0;
}

static void fill_devices(listing *listing) {
    const state *state = listing->exchange->tenant->state;
    const ledger *ledger = &state->ledger;
    for (const pool *pool = ledger->pools; pool < ledger->pools + ledger->pool_count; pool++) {
        device_record record = {.capacity = pool->capacity, .reserved = pool->reserved};
        const tenant *each = NULL;
        TAILQ_FOREACH(each, &state->tenants, link)
            record.spare += tenant_spare(each, pool, NULL);
        record.spare = MIN(record.spare, pool->used);
        record.used = pool->used - record.spare;
        text_copy(record.uuid, UUID_CAPACITY, pool->facts.uuid);
        fwrite(&record, sizeof record, 1, listing->out);
    }
    for (size_t i = 0; i < ledger->survey.count; i++) {
        device_record record = {0};
        text_copy(record.uuid, UUID_CAPACITY, ledger->survey.findings[i].uuid);
        text_copy(record.problem, sizeof record.problem, ledger->survey.findings[i].problem);
        if (*record.problem)
            fwrite(&record, sizeof record, 1, listing->out);
    }
}

static void count_group(const tenant_group *group, tenant_record *record) {
    const tenant_hold *hold = NULL;
    LIST_FOREACH(hold, &group->holds, link) {
        uint64_t size = hold->extent ? hold->extent->size : 0;
        if (hold->asleep)
            record->asleep += size;
        else if (hold->is_copy)
            record->saved += size;
        else
            record->resident += size;
        record->shared += hold->kind == HOLD_ATTACHMENT && !hold->asleep ? size : 0;
    }
}

static void fill_tenant(listing *listing, const tenant *tenant) {
    const ledger *ledger = &tenant->state->ledger;
    tenant_record record = {.pid = tenant->who.pid,
                            .uid = tenant->who.uid,
                            .priority = tenant->job->priority,
                            .share = tenant->job->share,
                            .max_share = tenant->job->max_share};
    text_copy(record.job, JOB_CAPACITY, tenant->job->name);
    const tenant_group *group = NULL;
    LIST_FOREACH(group, &tenant->groups, link)
        count_group(group, &record);
    for (size_t i = 0; i < ledger->pool_count; i++) {
        uint64_t copies = 0, spare = tenant_spare(tenant, &ledger->pools[i], &copies);
        record.resident -= MIN(spare - MIN(copies, spare), record.resident);
        record.saved -= MIN(copies, record.saved);
    }
    scheduler_describe(tenant, &record);
    fwrite(&record, sizeof record, 1, listing->out);
}

static void fill_tenants(listing *listing) {
    const tenant *each = NULL;
    TAILQ_FOREACH(each, &listing->exchange->tenant->state->tenants, link)
        if (each->job && !tenant_is_superseded(each))
            fill_tenant(listing, each);
}

static void fill_name(const name_entry *entry, void *context) {
    const listing *listing = context;
    const daemon_request *request = &listing->exchange->request;
    const tenant *asker = listing->exchange->tenant;
    if (!(request->flags & FLAG_ALL) && strcmp(entry->name_space, request->name_space) != 0)
        return;
    for (size_t i = 0; i < entry->segment_count; i++) {
        const segment *segment = &entry->segments[i];
        if (!segment->extent ||
            !(may_access(&asker->who, segment, false) || may_remove(&asker->who, segment)))
            continue;
        segment_record record;
        name_describe(entry, &asker->state->ledger.pools[i], &record);
        fwrite(&record, sizeof record, 1, listing->out);
    }
}

static void fill_segments(listing *listing) {
    names_walk(&listing->exchange->tenant->state->names, fill_name, listing);
}

int serve_devices(exchange *exchange) {
    return serve(exchange, sizeof(device_record), fill_devices);
}

int serve_tenants(exchange *exchange) {
    return serve(exchange, sizeof(tenant_record), fill_tenants);
}

int serve_segments(exchange *exchange) {
    return serve(exchange, sizeof(segment_record), fill_segments);
}
