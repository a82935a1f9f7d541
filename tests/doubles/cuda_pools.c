/* The double's stream-ordered allocator. Each card has its default pool, and one that can be
 * created. A pool keeps what is freed until it is trimmed, as a real one does below its release
 * threshold. What is allocated under capture is the graph's: it gets memory at the graph's upload
 * or launch, and keeps it likewise. */
#include "cuda_double.h"

#include <stdlib.h>

typedef struct block {
    LIST_ENTRY(block) link;
    int pool; /* its card's ordinal; plus CARDS, for one that was created */
    bool of_graph, is_free;
    void *address;
    uint64_t size;
    card_extent *extent; /* of a graph's, while it has memory */
} block;

static LIST_HEAD(, block) blocks;
static char pools[2 * CARDS];

static block *find(const void *address) {
    block *each = LIST_FIRST(&blocks);
    while (each && each->address != address)
        each = LIST_NEXT(each, link);
    return each;
}

static verdict allocate(int pool, uint64_t size, card_stream *stream, void **address) {
    block wanted = {.pool = pool,
                    .of_graph = capture_has(stream),
                    .size = round_up(size, CARD_PAGE)},
          *each = LIST_FIRST(&blocks);
    while (each && (wanted.of_graph || each->of_graph || !each->is_free || each->pool != pool ||
                    each->size < size))
        each = LIST_NEXT(each, link);
    if (!each) {
        verdict result = wanted.of_graph
                             ? card_reserve(wanted.size, &wanted.address)
                             : card_allocate(pool % CARDS, wanted.size, &wanted.address);
        if (result)
            return result;
        if (!(each = malloc(sizeof *each)))
            abort();
        *each = wanted;
        LIST_INSERT_HEAD(&blocks, each, link);
    }
    each->is_free = false;
    *address = each->address;
    return each->of_graph
               ? command_give(stream, &(command){COMMAND_ALLOCATE, .to = *address, .size = size})
               : CARD_OK;
}

verdict graph_memory_map(const command *allocation) {
    block *found = find(allocation->to);
    return found->extent ? CARD_OK
                         : card_create(found->pool, found->size, &found->extent)
                               ?: card_map(found->address, found->size, found->extent, 3);
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *pointer, size_t size, CUmemoryPool pool,
                                 CUstream stream) {
    return IN_CONTEXT(CARD_CALL(
        allocate((int)((char *)pool - pools), size, stream_for(stream), (void **)pointer)));
}

CUresult cuMemAllocAsync(CUdeviceptr *pointer, size_t size, CUstream stream) {
    return cuMemAllocFromPoolAsync(pointer, size, (CUmemoryPool)(pools + current()), stream);
}

static verdict give_back(void *address) {
    block *found = find(address);
    if (found)
        found->is_free = true;
    return found ? CARD_OK : card_free(address, false);
}

CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) {
    (void)stream;
    return IN_CONTEXT(CARD_CLEAN_UP(give_back(as_pointer(pointer))));
}

CUresult cuMemFree(CUdeviceptr pointer) {
    return cuMemFreeAsync(pointer, NULL);
}

CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device) {
    *pool = (CUmemoryPool)(pools + (device - DEVICE_BASE));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device) {
    return cuDeviceGetMemPool(pool, device);
}

static verdict measure(int pool, bool of_graphs, bool only_used, cuuint64_t *bytes) {
    const block *each = NULL;
    *bytes = 0;
    LIST_FOREACH(each, &blocks, link)
        if (each->pool == pool && each->of_graph == of_graphs && (!of_graphs || each->extent) &&
            !(only_used && each->is_free))
            *bytes += each->size;
    return CARD_OK;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
    bool only_used = attribute != CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT &&
                     attribute != CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH;
    return code(CARD_CALL(measure((int)((char *)pool - pools), false, only_used, value)));
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
    (void)attribute;
    return code(REQUIRE(pool && value, CARD_OK));
}

CUresult cuDeviceGetGraphMemAttribute(CUdevice device, CUgraphMem_attribute attribute,
                                      void *value) {
    bool only_used = attribute == CU_GRAPH_MEM_ATTR_USED_MEM_CURRENT;
    return code(CARD_CALL(measure(device - DEVICE_BASE, true, only_used, value)));
}

/* What work still uses is left alone. */
static verdict trim(int pool, bool of_graphs) {
    block *each = NULL, *next = NULL;
    LIST_FOREACH_SAFE(each, &blocks, link, next) {
        if (each->pool != pool || each->of_graph != of_graphs || !each->is_free ||
            (of_graphs && !each->extent) ||
            card_is_in_use(card_resolve(card_at(pool % CARDS), each->address, 1, false),
                           each->size))
            continue;
        if (of_graphs) {
            card_unmap(each->address, 0);
            card_release(each->extent);
            each->extent = NULL;
        } else {
            card_free(each->address, false);
            LIST_REMOVE(each, link);
            free(each);
        }
    }
    return CARD_OK;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t least) {
    return code(CARD_CALL(REQUIRE(!least, trim((int)((char *)pool - pools), false))));
}

CUresult cuDeviceGraphMemTrim(CUdevice device) {
    return code(CARD_CALL(trim(device - DEVICE_BASE, true)));
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
    *pool = (CUmemoryPool)(pools + CARDS + properties->location.id % CARDS);
    return code(REQUIRE(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE, CARD_OK));
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
    return (char *)pool < pools + CARDS ? CUDA_ERROR_INVALID_VALUE : cuMemPoolTrimTo(pool, 0);
}
