/* Memory that the program maps for itself, as PyTorch's expandable segments do. It is charged until
 * its last handle and mapping have gone, and never sleeps. */
#include "preempt/cuda/shim.h"

#include <stdlib.h>

typedef struct extent {
    registered key;
    _Atomic unsigned users; /* the registry, and each mapping */
    card *card;
    uint64_t size;
} extent;

typedef struct mapping {
    registered key;
    extent *extent; /* NULL if it is another process's, or on the host */
    uint64_t size;
} mapping;

static registry extents = REGISTRY, mappings = REGISTRY;

static void extent_drop(extent *extent) {
    /* Acquire and release, so that the last sees what the others did. */
    if (!extent || atomic_fetch_sub_explicit(&extent->users, 1, memory_order_acq_rel) != 1)
        return;
    client_refund(extent->card->client, extent->size);
    free(extent);
}

cu_result handle_create_extent(const intercepted *call) {
    const cu_properties *properties = ARGUMENT(call, 2, cu_properties);
    int device = 0;
    bool on_card = properties && properties->location.type == CUDA_ON_DEVICE &&
                   api.cuDeviceGet(&device, properties->location.id) == 0;
    card *card = on_card ? card_of(device) : NULL;
    extent *fresh = card ? malloc(sizeof *fresh) : NULL;
    if (!fresh)
        return pass_on(call);
    *fresh = (extent){.users = 1, .card = card, .size = call->words[1]};
    if (!card_charge(card, fresh->size)) {
        free(fresh);
        return CUDA_NO_MEMORY;
    }
    cu_result result = pass_on(call);
    if (result || !registry_add(&extents, &fresh->key, *ARGUMENT(call, 0, void *)))
        extent_drop(fresh);
    return result; // NOLINT(clang-analyzer-unix.Malloc): the registry has it
}

cu_result handle_retain_extent(const intercepted *call) {
    cu_result result = pass_on(call);
    if (result == 0)
        registry_retain(&extents, *ARGUMENT(call, 0, void *));
    return result;
}

cu_result handle_release_extent(const intercepted *call) {
    extent *last = registry_release(&extents, ARGUMENT(call, 0, void));
    cu_result result = pass_on(call);
    extent_drop(last);
    return result;
}

cu_result handle_map(const intercepted *call) {
    cu_result result = pass_on(call);
    mapping *fresh = result ? NULL : malloc(sizeof *fresh);
    if (!fresh)
        return result;
    *fresh = (mapping){.extent = registry_find(&extents, ARGUMENT(call, 3, void)),
                       .size = call->words[1]};
    if (!registry_add(&mappings, &fresh->key, ARGUMENT(call, 0, void)))
        free(fresh);
    else if (fresh->extent)
        atomic_fetch_add_explicit(&fresh->extent->users, 1, memory_order_relaxed);
    return 0; // NOLINT(clang-analyzer-unix.Malloc): the registry has it
}

/* One call may unmap several that lie side by side. */
cu_result handle_unmap(const intercepted *call) {
    cu_result result = pass_on(call);
    mapping *each = NULL;
    for (uint64_t done = 0; result == 0 && done < call->words[1] &&
                            (each = registry_release(&mappings, as_pointer(call->words[0] + done)));
         free(each)) {
        done += each->size;
        extent_drop(each->extent);
    }
    return result;
}
