/* The program's memory on a card: charged to its quota, or with --swap taken from the pool. */
#include "preempt/cuda/shim.h"

#include <stdlib.h>

#define ROW_ALIGNMENT 512

/* By its address, or an array's handle. */
typedef struct allocation {
    registered key;
    cu_context context; /* that it ends with */
    card *card;
    uint64_t size;
    carpool_buffer *buffer; /* if it is the pool's, which has then charged it */
} allocation;

static registry allocations = REGISTRY;

static void allocation_free(allocation *gone) {
    if (gone && gone->buffer) {
        atomic_fetch_sub_explicit(&gone->card->pooled, gone->size, memory_order_relaxed);
        carpool_buffer_close(gone->buffer);
    } else if (gone) {
        client_refund(gone->card->client, gone->size);
    }
    free(gone);
}

/* The call's first argument is where its result goes. */
static cu_result allocate(const intercepted *call, uint64_t size, bool may_swap) {
    const context *context = size && call->words[0] ? context_of(stream_of(call)) : NULL;
    allocation *fresh = context ? malloc(sizeof *fresh) : NULL;
    if (!fresh)
        return pass_on(call);
    *fresh = (allocation){.context = context->handle, .card = context->card, .size = size};
    int status =
        may_swap && swap_is_on() ? swap_allocate(context->card, size, &fresh->buffer) : -ENOTSUP;
    if (status == -ENOMEM && pools_trim(context->card))
        status = swap_allocate(context->card, size, &fresh->buffer);
    if (status == -ENOMEM || (status < 0 && !card_charge(context->card, size))) {
        free(fresh);
        return CUDA_NO_MEMORY;
    }
    cu_result result = fresh->buffer ? 0 : pass_on(call);
    if (fresh->buffer) {
        *ARGUMENT(call, 0, void *) = carpool_buffer_address(fresh->buffer);
        atomic_fetch_add_explicit(&context->card->pooled, size, memory_order_relaxed);
        if (call->id == HOOK_cuMemAllocPitch_v2)
            *ARGUMENT(call, 1, size_t) = round_up(call->words[2], ROW_ALIGNMENT);
    }
    const void *handle = result ? NULL : *ARGUMENT(call, 0, void *);
    allocation_free(registry_release(&allocations, handle)); /* one that a graph has freed */
    if (result || (!registry_add(&allocations, &fresh->key, handle) && !fresh->buffer))
        allocation_free(fresh);
    return result; // NOLINT(clang-analyzer-unix.Malloc): the registry has it
}

static uint64_t product(uint64_t a, uint64_t b) {
    return __builtin_mul_overflow(a, b, &a) ? UINT64_MAX : a;
}

cu_result handle_allocate(const intercepted *call) {
    return allocate(call, call->words[1], true);
}

cu_result handle_allocate_managed(const intercepted *call) {
    return allocate(call, call->words[1], false);
}

cu_result handle_allocate_rows(const intercepted *call) {
    return allocate(
        call, call->words[1] ? product(round_up(call->words[2], ROW_ALIGNMENT), call->words[3]) : 0,
        true);
}

/* The driver does not say how large an array is, so this leaves out its padding. */
cu_result handle_create_array(const intercepted *call) {
    if (!call->words[1])
        return pass_on(call);
    const cu_flat_array *flat = ARGUMENT(call, 1, cu_flat_array);
    cu_array array = call->id == HOOK_cuArrayCreate_v2
                         ? (cu_array){flat->width, flat->height, 1, flat->format, flat->channels, 0}
                         : *ARGUMENT(call, 1, cu_array);
    unsigned format = array.format;
    uint64_t width = format == CUDA_UNSIGNED_8 || format == CUDA_SIGNED_8 ? 1
                     : format == CUDA_UNSIGNED_16 || format == CUDA_SIGNED_16 || format == CUDA_HALF
                         ? 2
                         : 4;
    uint64_t size = product(product(array.width, MAX(array.height, 1)),
                            product(MAX(array.depth, 1), width * array.channels));
    if (call->id == HOOK_cuMipmappedArrayCreate)
        size = product(size / 3 + 1, 4);
    return allocate(call, array.flags & CUDA_ARRAY_UNBACKED ? 0 : size, false);
}

/* Pool memory is freed at once, so the work that may use it must end first. A graph that would free
 * it cannot, and it stays. */
cu_result handle_free(const intercepted *call) {
    allocation *known = registry_release(&allocations, ARGUMENT(call, 0, void));
    bool is_ordered = call->hook->stream >= 0;
    if (known && known->buffer && is_ordered && is_capturing(stream_of(call)))
        return registry_add(&allocations, &known->key, ARGUMENT(call, 0, void)) ? 0
                                                                                : CUDA_NO_MEMORY;
    cu_result result = !known || !known->buffer ? pass_on(call)
                       : is_ordered             ? api.cuStreamSynchronize(stream_of(call))
                                                : api.cuCtxSynchronize();
    if (result && known && !known->buffer)
        registry_add(&allocations, &known->key, ARGUMENT(call, 0, void));
    else
        allocation_free(known);
    return result;
}

static bool is_in_context(const void *record, const void *context) {
    return ((const allocation *)record)->context == context;
}

static bool is_pooled_in(const void *record, const void *context) {
    return is_in_context(record, context) && ((const allocation *)record)->buffer;
}

void allocations_forget(cu_context context, bool only_pooled) {
    for (allocation *each;
         (each = registry_take(&allocations, only_pooled ? is_pooled_in : is_in_context, context));)
        allocation_free(each);
}
