/* What the program is told of a card's size, by the driver and by NVML. */
#include "base/text.h"
#include "preempt/cuda/shim.h"

#include <string.h>

/* It takes no seat on a card that the program has not used. With --swap, the others make way, so
 * all that the program has not taken itself is free. */
static void shrink(const char *uuid, uint64_t *unused, uint64_t *total) {
    card *known = card_next(NULL);
    while (known && strcmp(known->uuid, uuid) != 0)
        known = card_next(known);
    if (known)
        pools_review(known, false);
    allowance allowed = known ? client_allowance(known->client, swap_is_on())
                              : allowance_without_client(uuid, *total);
    *total = MIN(*total, allowed.limit);
    if (swap_is_on() && allowed.pool) {
        uint64_t own = known ? READ(known->pooled) : 0;
        *total = MIN(*total, allowed.pool);
        *unused = *total - MIN(own, *total);
    }
    *unused = MIN(MIN(*unused, *total), (uint64_t)MAX(allowed.left, 0));
}

static void shrink_device(int device, size_t *unused, size_t *total) {
    char uuid[DEVICE_NAME_CAPACITY];
    if (card_identify(device, uuid, &(size_t){0}))
        shrink(uuid, unused, total);
}

cu_result handle_total_memory(const intercepted *call) {
    cu_result result = pass_on(call);
    if (result == 0)
        shrink_device((int)call->words[1], &(size_t){0}, ARGUMENT(call, 0, size_t));
    return result;
}

cu_result handle_free_memory(const intercepted *call) {
    size_t unused = 0, total = 0;
    int device = 0;
    cu_result result = call_driver(call->id, (word[HOOK_WORDS]){(word)&unused, (word)&total})
                           ?: api.cuCtxGetDevice(&device);
    if (result)
        return result;
    shrink_device(device, &unused, &total);
    for (int i = 0; i < 2; i++)
        if (call->words[i])
            *ARGUMENT(call, i, size_t) = i ? total : unused;
    return 0;
}

__attribute__((visibility("default"))) shim_shrinker carpool_cuda_shrink;

/* NVML spells a UUID as "GPU-" or "MIG-", and then the same digits in five parts. */
void carpool_cuda_shrink(const char *nvml_uuid, uint64_t *unused, uint64_t *total) {
    char uuid[DEVICE_NAME_CAPACITY] = "cuda-";
    for (const char *at = strchr(nvml_uuid, '-') ?: ""; *at; at++)
        if (*at != '-')
            text_append(uuid, sizeof uuid, "%c", *at);
    if (!clients_are_inherited())
        shrink(uuid, unused, total);
}
