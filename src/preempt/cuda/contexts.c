/* The records of cards and contexts. */
#include "base/text.h"
#include "preempt/cuda/flights.h"

#include <stdlib.h>

static registry cards = REGISTRY, contexts = REGISTRY;
static _Atomic(card *) newest; /* release and acquire, for the card; written under `making` */
static pthread_mutex_t making = PTHREAD_MUTEX_INITIALIZER;

static const void *key_of(int device) {
    return as_pointer((uint32_t)device);
}

bool card_identify(int device, char uuid[DEVICE_NAME_CAPACITY], size_t *size) {
    cu_uuid id;
    if (api.cuDeviceGetUuid_v2(&id, device) || api.cuDeviceTotalMem_v2(size, device))
        return false;
    device_spell_uuid("cuda", (const uint8_t *)id.bytes, uuid);
    return true;
}

static instant tend(void *card) {
    kernels_tend(card);
    pools_review(card, true);
    instant flights = flights_tend(card), turn = swap_tend();
    return MIN(flights, turn);
}

static card *card_create(int device) {
    char uuid[DEVICE_NAME_CAPACITY];
    size_t size = 0;
    card *fresh = card_identify(device, uuid, &size) ? malloc(sizeof *fresh) : NULL;
    if (!fresh)
        return NULL;
    *fresh = (card){.older = READ(newest),
                    .handle = device,
                    .pooling = PTHREAD_MUTEX_INITIALIZER,
                    .lock = PTHREAD_MUTEX_INITIALIZER,
                    .guarding = PTHREAD_MUTEX_INITIALIZER,
                    .order = PTHREAD_RWLOCK_INITIALIZER};
    text_copy(fresh->uuid, sizeof fresh->uuid, uuid);
    preempt_level level = run_settings()->level ? run_settings()->level : LEVEL_GATE;
    pthread_mutex_lock(&fresh->lock); /* its tender starts before `client` is set */
    fresh->client = client_create(uuid, size, level, tend, fresh);
    pthread_mutex_unlock(&fresh->lock);
    if (!fresh->client) {
        free(fresh);
        return NULL;
    }
    if (level == LEVEL_SLICE)
        client_fall_back(fresh->client, LEVEL_GATE, "CUDA launches cannot be sliced; try guard");
    atexit(clients_stop_tending);
    atomic_store_explicit(&newest, fresh, memory_order_release);
    return registry_add(&cards, &fresh->key, key_of(device)) ? fresh : NULL;
}

card *card_of(int device) {
    card *found = registry_find(&cards, key_of(device));
    if (found)
        return found;
    pthread_mutex_lock(&making);
    found = registry_find(&cards, key_of(device)) ?: card_create(device);
    pthread_mutex_unlock(&making);
    return found;
}

card *card_next(const card *card) {
    return card ? card->older : atomic_load_explicit(&newest, memory_order_acquire);
}

int ordinal_of(int device) {
    int ordinal = 0, handle = 0;
    while (api.cuDeviceGet(&handle, ordinal) == 0 && handle != device)
        ordinal++;
    return ordinal;
}

cu_capture_mode context_enter(const context *context) {
    cu_capture_mode mode = CUDA_RELAXED;
    api.cuCtxPushCurrent_v2(context->handle);
    api.cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
}

void context_leave(cu_capture_mode mode) {
    api.cuThreadExchangeStreamCaptureMode(&mode);
    api.cuCtxPopCurrent_v2(&(cu_context){NULL});
}

static context *context_create(cu_context handle) {
    int device = 0;
    if (api.cuCtxPushCurrent_v2(handle))
        return NULL;
    cu_result result = api.cuCtxGetDevice(&device);
    api.cuCtxPopCurrent_v2(&(cu_context){NULL});
    card *card = result ? NULL : card_of(device);
    context *fresh = card ? malloc(sizeof *fresh) : NULL;
    if (fresh)
        *fresh = (context){.handle = handle, .card = card};
    if (fresh && registry_add(&contexts, &fresh->key, handle))
        return fresh;
    free(fresh);
    return registry_find(&contexts, handle);
}

context *context_of(cu_stream stream) {
    cu_context handle = NULL;
    if ((uintptr_t)stream <= CUDA_THREAD_STREAM || api.cuStreamGetCtx(stream, &handle))
        api.cuCtxGetCurrent(&handle);
    return handle ? registry_find(&contexts, handle) ?: context_create(handle) : NULL;
}

context *context_find(cu_context handle) {
    return registry_find(&contexts, handle);
}

void context_forget(cu_context handle) {
    free(registry_release(&contexts, handle));
}
