/* Listings go out as blobs: one message whatever their size, so a slow reader holds nobody up. */
#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "daemon/tenant.h"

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
    const ledger *ledger = &listing->exchange->tenant->state->ledger;
    for (const pool *pool = ledger->pools; pool < ledger->pools + ledger->pool_count; pool++) {
        device_record record = {.capacity = pool->capacity, .used = pool->used};
        text_copy(record.uuid, UUID_CAPACITY, pool->device->uuid);
        fwrite(&record, sizeof record, 1, listing->out);
    }
}

static void fill_tenants(listing *listing) {
    const tenant *each = NULL;
    TAILQ_FOREACH(each, &listing->exchange->tenant->state->tenants, link) {
        tenant_record record = {each->who.pid, each->who.uid, each->resident, each->shared, ""};
        text_copy(record.job, JOB_CAPACITY, each->job);
        if (each->version)
            fwrite(&record, sizeof record, 1, listing->out);
    }
}

static void fill_name(const name_entry *entry, void *context) {
    const listing *listing = context;
    const daemon_request *request = &listing->exchange->request;
    const tenant *asker = listing->exchange->tenant;
    if (!(request->flags & FLAG_ALL) && strcmp(entry->name_space, request->name_space) != 0)
        return;
    for (size_t i = 0; i < asker->state->ledger.pool_count; i++) {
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
