/* The driver's own pools: the stream-ordered ones, and the one that a card has for graphs. They
 * keep what is freed and grow in steps of their own, so a quota is charged what they have reserved,
 * not what was asked of them. The driver gives memory back unasked, which pools_review() notices.
 */
#include "preempt/cuda/shim.h"

#include <stdlib.h>

typedef struct driver_pool {
    LIST_ENTRY(driver_pool) link;
    cu_pool handle; /* NULL for the graphs' */
    uint64_t charged;
    bool was_created;  /* by the program, which may destroy it */
    bool is_abandoned; /* it has, but some of its memory is still in use */
} driver_pool;

static _Atomic bool graphs_allocate; /* relaxed: a graph is made before it is launched */

/* The functions that take a pool are called under the card's `pooling`, and so are these two. */

static driver_pool *find_pool(const card *card, cu_pool handle) {
    driver_pool *each = LIST_FIRST(&card->pools);
    while (each && each->handle != handle)
        each = LIST_NEXT(each, link);
    return each;
}

static driver_pool *pool_of(card *card, cu_pool handle) {
    driver_pool *found = find_pool(card, handle);
    if (!found && (found = calloc(1, sizeof *found))) {
        found->handle = handle;
        LIST_INSERT_HEAD(&card->pools, found, link);
    }
    return found;
}

/* If the driver does not say, nothing has changed. */
static uint64_t reserved_by(const card *card, const driver_pool *pool) {
    uint64_t bytes = 0;
    cu_result result =
        pool->handle ? api.cuMemPoolGetAttribute(pool->handle, CUDA_POOL_RESERVED, &bytes)
                     : api.cuDeviceGetGraphMemAttribute(card->handle, CUDA_GRAPHS_RESERVED, &bytes);
    return result ? pool->charged : bytes;
}

static uint64_t used_in(const driver_pool *pool) {
    uint64_t bytes = 0;
    api.cuMemPoolGetAttribute(pool->handle, CUDA_POOL_USED, &bytes);
    return bytes;
}

static void refund_what_is_gone(const card *card, driver_pool *pool) {
    uint64_t kept = MIN(reserved_by(card, pool), pool->charged);
    if (kept < pool->charged)
        client_refund(card->client, pool->charged - kept);
    pool->charged = kept;
}

static void trim(const card *card, driver_pool *pool) {
    cu_capture_mode mode = CUDA_RELAXED;
    api.cuThreadExchangeStreamCaptureMode(&mode);
    if (pool->handle)
        api.cuMemPoolTrimTo(pool->handle, 0);
    else
        api.cuDeviceGraphMemTrim(card->handle);
    api.cuThreadExchangeStreamCaptureMode(&mode);
    refund_what_is_gone(card, pool);
}

/* Gives whether that made room. */
static bool trim_all_but(const card *card, const driver_pool *spared) {
    bool shrank = false;
    driver_pool *each = NULL;
    LIST_FOREACH(each, &card->pools, link) {
        uint64_t before = each->charged;
        if (each != spared)
            trim(card, each);
        shrank |= each->charged < before;
    }
    return shrank;
}

static bool charge(const card *card, uint64_t bytes, const driver_pool *spared) {
    return client_charge(card->client, bytes) ||
           (trim_all_but(card, spared) && client_charge(card->client, bytes));
}

/* Makes the charge what the pool has reserved. False if the quota refuses that. */
static bool settle(const card *card, driver_pool *pool) {
    uint64_t reserved = reserved_by(card, pool);
    if (reserved > pool->charged && !charge(card, reserved - pool->charged, pool))
        return false;
    if (reserved < pool->charged)
        client_refund(card->client, pool->charged - reserved);
    pool->charged = reserved;
    return true;
}

/* Takes back what the stream has just been given. The wait is without the lock, since the stream
 * may be waiting for another thread's next call. */
static cu_result refuse_late(card *card, driver_pool *pool, cu_stream stream) {
    cu_pool handle = pool->handle;
    cu_capture_mode mode = CUDA_RELAXED;
    pthread_mutex_unlock(&card->pooling);
    api.cuThreadExchangeStreamCaptureMode(&mode);
    api.cuStreamSynchronize(stream);
    api.cuThreadExchangeStreamCaptureMode(&mode);
    pthread_mutex_lock(&card->pooling);
    if ((pool = find_pool(card, handle)))
        trim(card, pool);
    return CUDA_NO_MEMORY;
}

/* What the pool must grow by at least is charged first, so that a request far past the quota never
 * reaches the driver. */
static cu_result allocate_from(const intercepted *call, card *card, driver_pool *pool) {
    uint64_t used = used_in(pool), needed = used + MIN(call->words[1], UINT64_MAX - used);
    if (needed > pool->charged && !charge(card, needed - pool->charged, pool))
        return CUDA_NO_MEMORY;
    pool->charged = MAX(pool->charged, needed);
    cu_result result = pass_on(call);
    if (settle(card, pool) || result)
        return result;
    api.cuMemFreeAsync(*ARGUMENT(call, 0, cu_pointer), stream_of(call));
    return refuse_late(card, pool, stream_of(call));
}

/* NULL for a pool of host memory, or of another process's. */
static card *owner_of(cu_pool handle) {
    for (card *each = card_next(NULL); each; each = card_next(each)) {
        pthread_mutex_lock(&each->pooling);
        bool has_it = find_pool(each, handle);
        pthread_mutex_unlock(&each->pooling);
        if (has_it)
            return each;
    }
    cu_pool theirs = NULL;
    for (int ordinal = 0, count = 0, device = 0;
         api.cuDeviceGetCount(&count) == 0 && ordinal < count; ordinal++)
        if (api.cuDeviceGet(&device, ordinal) == 0 &&
            api.cuDeviceGetDefaultMemPool(&theirs, device) == 0 && theirs == handle)
            return card_of(device);
    return NULL;
}

/* A pool that is too scattered to hold the request is trimmed by the first attempt. */
cu_result handle_allocate_ordered(const intercepted *call) {
    const context *context = call->words[0] && call->words[1] ? context_of(stream_of(call)) : NULL;
    if (!context || is_capturing(stream_of(call))) {
        if (context)
            WRITE(graphs_allocate, true);
        return pass_on(call);
    }
    cu_pool handle = call->hook->stream == 3 ? ARGUMENT(call, 2, void) : NULL;
    if (call->hook->stream != 3)
        api.cuDeviceGetMemPool(&handle, context->card->handle);
    card *card = handle ? owner_of(handle) : NULL;
    if (!card)
        return pass_on(call);
    cu_result result = CUDA_NO_MEMORY;
    pthread_mutex_lock(&card->pooling);
    for (int attempt = 0; attempt < 2 && result == CUDA_NO_MEMORY; attempt++) {
        driver_pool *pool = pool_of(card, handle);
        result = pool ? allocate_from(call, card, pool) : result;
    }
    pthread_mutex_unlock(&card->pooling);
    return result;
}

cu_result handle_create_pool(const intercepted *call) {
    cu_result result = pass_on(call);
    const cu_properties *properties = ARGUMENT(call, 1, cu_properties); /* it begins alike */
    int device = 0;
    bool on_card = result == 0 && properties->location.type == CUDA_ON_DEVICE &&
                   api.cuDeviceGet(&device, properties->location.id) == 0;
    card *card = on_card ? card_of(device) : NULL;
    if (!card)
        return result;
    pthread_mutex_lock(&card->pooling);
    driver_pool *pool = pool_of(card, *ARGUMENT(call, 0, cu_pool));
    if (pool)
        pool->was_created = true;
    pthread_mutex_unlock(&card->pooling);
    return 0;
}

/* The driver would keep such a pool too, but could no longer be asked about it. */
static void review(const card *card, driver_pool *pool) {
    if (!pool->is_abandoned || used_in(pool)) {
        refund_what_is_gone(card, pool);
        return;
    }
    call_driver(HOOK_cuMemPoolDestroy, (word[HOOK_WORDS]){(word)pool->handle});
    client_refund(card->client, pool->charged);
    LIST_REMOVE(pool, link);
    free(pool);
}

cu_result handle_destroy_pool(const intercepted *call) {
    cu_pool handle = ARGUMENT(call, 0, void);
    card *card = handle ? owner_of(handle) : NULL;
    if (!card)
        return pass_on(call);
    pthread_mutex_lock(&card->pooling);
    driver_pool *pool = find_pool(card, handle);
    bool is_ours_to_end = pool && pool->was_created;
    if (is_ours_to_end) {
        pool->is_abandoned = true;
        review(card, pool);
    }
    pthread_mutex_unlock(&card->pooling);
    return is_ours_to_end ? 0 : pass_on(call);
}

cu_result handle_add_node(const intercepted *call) {
    const unsigned *type = ARGUMENT(call, call->id == HOOK_cuGraphAddNode_v2 ? 5 : 4, unsigned);
    if (call->id == HOOK_cuGraphAddMemAllocNode || (type && *type == CUDA_ALLOCATION_NODE))
        WRITE(graphs_allocate, true);
    return handle_touch(call);
}

/* Only an upload tells how much a graph takes, so the memory is held until it is refused. */
cu_result pools_admit_graph(const intercepted *call) {
    cu_stream stream = stream_of(call);
    const context *context = READ(graphs_allocate) ? context_of(stream) : NULL;
    if (!context || is_capturing(stream))
        return 0;
    card *card = context->card;
    cu_result result = swap_enter();
    if (result)
        return result;
    pthread_mutex_lock(&card->pooling);
    driver_pool *pool = pool_of(card, NULL);
    if (!pool || api.cuGraphUpload(ARGUMENT(call, 0, void), stream) == CUDA_NO_MEMORY)
        result = CUDA_NO_MEMORY; /* any other fault is for the call itself to find */
    if (pool && !settle(card, pool))
        result = refuse_late(card, pool, stream);
    pthread_mutex_unlock(&card->pooling);
    swap_leave();
    return result;
}

cu_result handle_upload_graph(const intercepted *call) {
    return pools_admit_graph(call) ?: handle_touch(call);
}

bool pools_trim(card *card) {
    pthread_mutex_lock(&card->pooling);
    bool shrank = trim_all_but(card, NULL);
    pthread_mutex_unlock(&card->pooling);
    return shrank;
}

bool card_charge(card *card, uint64_t bytes) {
    return client_charge(card->client, bytes) ||
           (pools_trim(card) && client_charge(card->client, bytes));
}

/* The client's thread must go on beating, so it does not wait for the lock. */
void pools_review(card *card, bool is_routine) {
    instant now = clock_now();
    if (is_routine ? pthread_mutex_trylock(&card->pooling) : pthread_mutex_lock(&card->pooling))
        return;
    if (!is_routine || now >= card->pools_seen_at + HEARTBEAT / 2) {
        card->pools_seen_at = now;
        driver_pool *each = NULL, *following = NULL;
        LIST_FOREACH_SAFE(each, &card->pools, link, following)
            review(card, each);
    }
    pthread_mutex_unlock(&card->pooling);
}
