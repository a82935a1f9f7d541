#include "daemon/accounts/ledger.h"

#include "base/error.h"
#include "base/fork.h"
#include "base/text.h"
#include "base/thread.h"
#include "daemon/accounts/names.h"
#include "device/driver.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SLOW_TO_FREE (16 * MIB)

void ledger_add_pool(ledger *ledger, const finding *facts) {
    pool *fresh = &ledger->pools[ledger->pool_count];
    uint64_t whole = facts->on_host ? facts->available : MIN(facts->total, LARGEST_EXTENT);
    *fresh = (pool){.facts = *facts,
                    .device = facts->on_host ? &host_device : NULL,
                    .index = ledger->pool_count++,
                    .capacity = pool_default_size(whole),
                    .reserves = ledger->reserves_cards && !facts->on_host};
    TAILQ_INIT(&fresh->dormant);
}

void ledger_add_found_pools(ledger *ledger) {
    for (size_t i = 0, usable = 1; i < ledger->survey.count; i++)
        if (!*ledger->survey.findings[i].problem && usable++ >= ledger->pool_count)
            ledger_add_pool(ledger, &ledger->survey.findings[i]);
}

void ledger_read_survey(ledger *ledger) {
    survey_read(&ledger->survey);
    if (!ledger->survey.done)
        return;
    ledger_add_found_pools(ledger);
    change_note(&ledger->changes, &ledger->devices_change, KEPT_DEVICE, NULL);
}

int ledger_find_pool(ledger *ledger, const char *device, pool **found) {
    for (pool *each = ledger->pools; each < ledger->pools + ledger->pool_count; each++) {
        if (strcmp(each->facts.uuid, device) == 0 || strcmp(each->facts.name, device) == 0) {
            *found = each;
            return 0;
        }
    }
    survey_explain(&ledger->survey, device);
    return -ENODEV;
}

int pool_load_driver(pool *pool, const device **found) {
    *found = pool->device;
    int status = *found ? 0 : device_by_uuid(pool->facts.uuid, found);
    pool->device = *found;
    return status == 0 && !*found ? -ENODEV : status;
}

int pool_create(pool *pool, uint64_t bytes, extent_handle *handle) {
    const device *device = NULL;
    int status = pool_load_driver(pool, &device);
    return status != 0 ? status : device->operations->create(device, bytes, handle);
}

int account_create(uint64_t id, account **created) {
    *created = calloc(1, sizeof **created);
    if (!*created)
        return fail_no_memory();
    (*created)->id = id;
    (*created)->references = 1;
    return 0;
}

void account_drop(account *account) {
    if (account && --account->references == 0)
        free(account);
}

void account_set_quota(account *account, const pool *pool, quota quota) {
    if (!pool)
        memset(account->quotas, 0, sizeof account->quotas);
    *(pool ? &account->quotas[pool->index] : &account->each) = quota;
}

uint64_t quota_bytes(quota quota, uint64_t whole) {
    if (quota.unit == QUOTA_BILLIONTHS)
        return (uint64_t)((long double)whole * MIN(quota.value, 1000000000) / 1e9L);
    return quota.unit == QUOTA_BYTES ? quota.value : UINT64_MAX;
}

uint64_t account_quota(const account *account, const pool *pool) {
    quota own = account->quotas[pool->index];
    return quota_bytes(own.unit ? own : account->each, pool->facts.total);
}

int ledger_new_extent(ledger *ledger, pool *pool, uint64_t id, uint64_t size, extent **made) {
    while (!id || tree_find(&ledger->extents, &id, compare_ids))
        id = ++ledger->last_id;
    extent *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    *fresh = (extent){.id = id,
                      .pool = pool,
                      .size = size,
                      .bytes = round_up(MAX(MIN(size, LARGEST_EXTENT), 1), pool->facts.granularity),
                      .handle = NO_EXTENT,
                      .file = -1,
                      .references = 1};
    if (!tsearch(fresh, &ledger->extents, compare_ids)) {
        free(fresh);
        return fail_no_memory();
    }
    *made = fresh;
    return 0;
}

static void forget(ledger *ledger, extent *extent) {
    extent_evict(extent);
    tdelete(extent, &ledger->extents, compare_ids);
    free(extent);
}

void ledger_drop(ledger *ledger, extent *extent) {
    if (!extent || --extent->references)
        return;
    if (extent->pool->facts.on_host) /* first, so that it is the keeper who waits for the pages */
        extent_release_handle(extent);
    publication_end(extent);
    if (extent->copy && --extent->copy->references == 0)
        forget(ledger, extent->copy);
    forget(ledger, extent);
}

void extent_charge(extent *extent, payers payers) {
    extent->resident = true;
    extent->payers = payers;
    extent->pool->used += extent->bytes;
    for (size_t i = 0; i < PAYERS; i++) {
        payers.all[i]->used[extent->pool->index] += extent->bytes;
        payers.all[i]->references++;
    }
}

int extent_realise(extent *extent, payers payers) {
    extent_charge(extent, payers);
    if (extent->is_elastic) {
        ballast_make_way(extent->pool, extent->bytes, NULL);
        return 0;
    }
    extent->empty = extent->movable;
    int status = ballast_make_way(extent->pool, extent->bytes, &extent->handle)
                     ? 0
                     : pool_create(extent->pool, extent->bytes, &extent->handle);
    if (status < 0)
        extent_evict(extent);
    else
        payers.usage->files++;
    return status;
}

void extent_resize(extent *extent, uint64_t bytes) {
    uint64_t before = extent->bytes, change = bytes - before; /* which wraps around to subtract */
    extent->size = extent->bytes = bytes;
    if (!extent->resident)
        return;
    extent->pool->used += change;
    for (size_t i = 0; i < PAYERS; i++)
        extent->payers.all[i]->used[extent->pool->index] += change;
    if (bytes > before)
        ballast_make_way(extent->pool, change, NULL);
}

bool extent_has_handle(const extent *extent) {
    return extent->handle.fd >= 0 || extent->handle.has_native;
}

void extent_adopt_fd(extent *extent, int fd) {
    extent->handle.fd = fd;
    extent->payers.usage->files += fd >= 0;
}

void extent_adopt_file(extent *extent, int fd) {
    extent->file = fd;
    extent->saved = true;
    extent->publication->usage->files++;
}

/* Whoever closes a large file last waits for it to be freed. The pause lets the keeper go first. */
static void *close_last(void *fd) {
    usleep(100000);
    fd_leave_to_children((int)(intptr_t)fd); /* fd_close() would hold a lock throughout */
    close((int)(intptr_t)fd);
    return NULL;
}

void extent_release_file(extent *extent) {
    if (extent->file < 0)
        return;
    struct stat file;
    pthread_t thread;
    if (fstat(extent->file, &file) == 0 && (uint64_t)file.st_size >= SLOW_TO_FREE &&
        thread_start(&thread, "carpool-close", close_last, as_pointer((uint64_t)extent->file)) == 0)
        pthread_detach(thread);
    else
        fd_close(&extent->file);
    extent->file = -1;
    extent->publication->usage->files--;
}

int extent_make_keepable(extent *extent) {
    const device *device = extent->pool->device;
    if (extent->handle.fd >= 0 || !extent->handle.has_native || device->kind->driver->identify)
        return 0;
    extent_handle exported = NO_EXTENT;
    int status = device->operations->export(device, &extent->handle, true, 0, &exported);
    extent->handle.fd = exported.fd;
    return status;
}

void extent_release_handle(extent *extent) {
    if (!extent_has_handle(extent))
        return;
    /* Without its driver, the daemon can have only an fd that it was given. */
    const device *device = extent->pool->device ? extent->pool->device : &host_device;
    device->operations->release(device, &extent->handle);
    extent->payers.usage->files--;
}

static void set_dormant(extent *extent, bool dormant) {
    if (dormant && !extent->dormant)
        TAILQ_INSERT_TAIL(&extent->pool->dormant, extent, dormant_link);
    if (!dormant && extent->dormant)
        TAILQ_REMOVE(&extent->pool->dormant, extent, dormant_link);
    extent->dormant = dormant;
}

void extent_changed(const extent *extent) {
    publication *published = extent->publication;
    if (published)
        change_note(&published->names->ledger->changes, &published->change, KEPT_EXTENT, published);
}

void extent_evict(extent *extent) {
    if (!extent->resident)
        return;
    extent_release_handle(extent);
    set_dormant(extent, false);
    extent->resident = false;
    INVARIANT(extent->pool->used >= extent->bytes);
    extent->pool->used -= extent->bytes;
    for (size_t i = 0; i < PAYERS; i++) {
        INVARIANT(extent->payers.all[i]->used[extent->pool->index] >= extent->bytes);
        extent->payers.all[i]->used[extent->pool->index] -= extent->bytes;
        account_drop(extent->payers.all[i]);
    }
    extent->payers = (payers){0};
    if (extent->publication && !extent->empty) {
        extent_changed(extent);
        extent->publication->names->ledger->changes.frees_card_memory |=
            !extent->pool->facts.on_host;
    }
}

void extent_review(extent *extent) {
    if (!extent->awake && extent->empty)
        extent_evict(extent);
    set_dormant(extent, extent->resident && extent->saved && !extent->awake);
}
