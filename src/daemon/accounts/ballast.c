/* Ballast: extents that hold the unused part of a reserved pool, so that outsiders cannot take it.
 * They are small, so that making one does not hold up the daemon. Only the newest may be smaller
 * than a whole piece. */
#include "base/error.h"
#include "daemon/accounts/ledger.h"
#include "device/host.h"

#include <stdlib.h>

#define PIECE (64 * MIB)
#define STEP (2 * MIB)

typedef struct ballast {
    SLIST_ENTRY(ballast) link;
    uint64_t bytes;
    extent_handle handle;
} ballast;

static uint64_t unused_in(const pool *pool) {
    return pool->capacity - MIN(pool->used, pool->capacity);
}

static uint64_t step_of(const pool *pool) {
    return round_up(STEP, pool->facts.granularity);
}

bool ballast_is_short(const pool *pool) {
    return pool->reserves && unused_in(pool) >= pool->reserved + step_of(pool);
}

uint64_t ballast_most_pieces(const pool *pool) {
    return pool->reserves ? unused_in(pool) / PIECE + 1 : 0;
}

static extent_handle take_piece(pool *pool) {
    ballast *piece = SLIST_FIRST(&pool->ballast);
    extent_handle handle = piece->handle;
    SLIST_REMOVE_HEAD(&pool->ballast, link);
    pool->reserved -= piece->bytes;
    free(piece);
    return handle;
}

static void drop_piece(pool *pool) {
    extent_handle handle = take_piece(pool);
    pool->device->operations->release(pool->device, &handle);
}

/* A pool of the default size cannot promise what outsiders had first. It takes its usual part of
 * the rest, which leaves the tenants room for their contexts. */
static void shrink_to_what_it_has(pool *pool) {
    pool->capacity = pool_default_size(pool->used + pool->reserved);
    pool->is_sized = true;
    while (pool->reserved > unused_in(pool))
        drop_piece(pool);
}

int ballast_add_piece(pool *pool) {
    uint64_t whole = round_up(PIECE, step_of(pool));
    if (!SLIST_EMPTY(&pool->ballast) && SLIST_FIRST(&pool->ballast)->bytes < whole)
        drop_piece(pool);
    ballast *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    fresh->bytes = MIN(whole, (unused_in(pool) - pool->reserved) / step_of(pool) * step_of(pool));
    int status = pool_create(pool, fresh->bytes, &fresh->handle);
    if (status < 0) {
        free(fresh);
        if (status != -ENOMEM || pool->is_sized || !pool->reserved)
            return status;
        shrink_to_what_it_has(pool);
        return 0;
    }
    SLIST_INSERT_HEAD(&pool->ballast, fresh, link);
    pool->reserved += fresh->bytes;
    pool->is_sized |= !ballast_is_short(pool);
    if (pool->facts.on_host)
        status = host_allocate(fresh->handle.fd, 0, fresh->bytes);
    if (status < 0)
        drop_piece(pool);
    return status;
}

/* On the host a piece is not handed on: it is in small pages, and charged to the daemon. */
bool ballast_make_way(pool *pool, uint64_t bytes, extent_handle *handle) {
    ballast *newest = SLIST_FIRST(&pool->ballast);
    bool fits = handle && newest && newest->bytes == bytes && !pool->facts.on_host;
    uint64_t kept = MIN(pool->reserved - MIN(bytes, pool->reserved), unused_in(pool));
    if (fits)
        *handle = take_piece(pool);
    while (pool->reserved > kept)
        drop_piece(pool);
    return fits;
}

void ballast_visit_fds(const pool *pool, void (*visit)(int, void *), void *context) {
    const ballast *each = NULL;
    SLIST_FOREACH(each, &pool->ballast, link)
        if (each->handle.fd >= 0)
            visit(each->handle.fd, context);
}

void ballast_clear(pool *pool) {
    while (!SLIST_EMPTY(&pool->ballast))
        drop_piece(pool);
}
