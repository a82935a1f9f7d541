/* The symmetric heap: one sparse memfd, so that a neighbour maps it once. Its *arenas* are backed,
 * charged to the pool and registered. A large block has an arena to itself, and small ones share
 * arenas of one granule. The books are in private memory, out of reach of stray puts. */
#include "base/file.h"
#include "base/fork.h"
#include "base/text.h"
#include "device/host.h"
#include "shmem/memory/memory.h"
#include "shmem/network/network.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

#define GRANULE (2 * MIB)
#define UNIT 64 /* so that blocks do not share cache lines */
#define UNITS (GRANULE / UNIT)
#define LARGEST_SMALL MIB
#define LARGEST_SPARE (64 * MIB)
#define LARGEST_ALIGNMENT GIB

typedef struct arena {
    zone zone;
    TAILQ_ENTRY(arena) link; /* by address */
    struct hold *charge;
    uint64_t used;
    uint32_t first_free; /* no unit before it is free */
    uint16_t *lengths;   /* of small blocks, in units, at the first unit of each */
} arena;

static struct {
    int fd;
    uint64_t capacity, used, serial, alignment;
    TAILQ_HEAD(arena_list, arena) arenas;
    arena *spare;                 /* the last to become empty, kept for the next block */
    _Atomic(arena *) *by_granule; /* release and acquire, since other threads go on */
} heap = {.fd = -1};

static uint64_t offset_of(const void *address) {
    return (uintptr_t)address - (uintptr_t)world.heap;
}

/* A memfd is a file to the limit on their size, and passing that is a signal. */
uint64_t heap_largest_capacity(void) {
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(RLIMIT_FSIZE, &limit);
    return (MAX(limit.rlim_cur / 2 / GRANULE, 2) - 2) * GRANULE;
}

/* Twice the capacity leaves room for rounding and for holes. */
int heap_open(uint64_t capacity) {
    uint64_t span = round_up(2 * capacity, GRANULE) + 4 * GRANULE, alignment = LARGEST_ALIGNMENT;
    while (alignment > span)
        alignment /= 2;
    heap = (__typeof__(heap)){.fd = -1, .capacity = capacity, .alignment = alignment};
    TAILQ_INIT(&heap.arenas);
    if (!capacity || capacity > heap_largest_capacity())
        return fail(EFBIG, "a heap of %s needs a higher limit on the size of files (ulimit -f)",
                    size_format(capacity).text);
    heap.fd = memfd_sized("carpool-heap", span);
    if (heap.fd < 0)
        return heap.fd;
    heap.by_granule = calloc(span / GRANULE, sizeof *heap.by_granule);
    char *area = mmap(NULL, span + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (area == MAP_FAILED || !heap.by_granule)
        return fail(ENOMEM, "there are no addresses for a heap of %s; lower SHMEM_SYMMETRIC_SIZE",
                    size_format(capacity).text);
    uint64_t skip = -(uintptr_t)area % alignment;
    if (skip)
        munmap(area, skip);
    munmap(area + skip + span, alignment - skip);
    world.heap = area + skip;
    world.heap_span = span;
    return 0;
}

int heap_fd(void) {
    return heap.fd;
}

static void set_owner(const arena *place, arena *owner) {
    uint64_t start = offset_of(place->zone.address);
    for (uint64_t at = start; at < start + place->zone.size; at += GRANULE)
        atomic_store_explicit(&heap.by_granule[at / GRANULE], owner, memory_order_release);
    const arena *last = TAILQ_LAST(&heap.arenas, arena_list);
    atomic_store_explicit(&world.heap_used,
                          last ? offset_of(last->zone.address) + last->zone.size : 0,
                          memory_order_relaxed);
}

static arena *arena_at(const void *address) {
    uint64_t offset = offset_of(address);
    return offset < world.heap_span
               ? atomic_load_explicit(&heap.by_granule[offset / GRANULE], memory_order_acquire)
               : NULL;
}

zone *heap_zone(const void *address, size_t size) {
    arena *owner = arena_at(address);
    return owner && range_fits((uint64_t)((const char *)address - owner->zone.address), size,
                               owner->zone.size)
               ? &owner->zone
               : NULL;
}

static void destroy(arena *old) {
    if (!old)
        return;
    heap.spare = heap.spare == old ? NULL : heap.spare;
    TAILQ_REMOVE(&heap.arenas, old, link);
    set_owner(old, NULL);
    zone_withdraw(&old->zone);
    host_operations.unmap(&host_device, old->zone.address, old->zone.size);
    host_discard(heap.fd, offset_of(old->zone.address), old->zone.size);
    carpool_private_refund(old->charge);
    free(old->lengths);
    free(old);
}

static int back(arena *fresh) {
    zone *zone = &fresh->zone;
    int status = carpool_private_charge(zone->size, &fresh->charge);
    if (status == 0)
        status = host_map_at(zone->address, zone->size, heap.fd, offset_of(zone->address),
                             CARPOOL_READ_WRITE);
    if (status == 0)
        status = host_back(heap.fd, offset_of(zone->address), zone->address, zone->size, NULL);
    return status < 0 ? status : zone_offer(zone);
}

static arena *create(uint64_t size, uint64_t alignment, int *status) {
    uint64_t start = 0;
    arena *next = TAILQ_FIRST(&heap.arenas);
    for (; next && start + size > offset_of(next->zone.address); next = TAILQ_NEXT(next, link))
        start = round_up(offset_of(next->zone.address) + next->zone.size, alignment);
    if (!range_fits(start, size, world.heap_span))
        return NULL;
    arena *fresh = require_memory("shmem_malloc", 1, sizeof *fresh);
    fresh->zone = (zone){.address = world.heap + start, .size = size};
    text_format(fresh->zone.name, sizeof fresh->zone.name, "heap %" PRIu64, heap.serial++);
    if (next)
        TAILQ_INSERT_BEFORE(next, fresh, link);
    else
        TAILQ_INSERT_TAIL(&heap.arenas, fresh, link);
    *status = back(fresh);
    set_owner(fresh, fresh);
    return fresh;
}

static char *take_units(arena *owner, uint64_t size, uint64_t alignment) {
    uint64_t wanted = size / UNIT, step = MAX(alignment / UNIT, 1);
    if (!owner->lengths || owner->used + size > GRANULE)
        return NULL;
    while (owner->first_free < UNITS && owner->lengths[owner->first_free])
        owner->first_free += owner->lengths[owner->first_free];
    for (uint64_t at = owner->first_free, start = round_up(at, step); at < UNITS;) {
        if (owner->lengths[at]) {
            at += owner->lengths[at];
            start = round_up(at, step);
        } else if (++at == start + wanted) {
            owner->lengths[start] = (uint16_t)wanted;
            owner->used += size;
            return owner->zone.address + start * UNIT;
        }
    }
    return NULL;
}

static char *take_new_arena(uint64_t size, uint64_t alignment, bool small, bool *is_new,
                            int *status) {
    arena *owner = heap.spare;
    heap.spare = NULL;
    if (!owner || owner->zone.size != round_up(size, GRANULE) ||
        offset_of(owner->zone.address) % alignment) {
        destroy(owner);
        owner = create(round_up(size, GRANULE), alignment, status);
        *is_new = true;
    }
    if (owner && small) {
        owner->lengths = require_memory("shmem_malloc", UNITS, sizeof *owner->lengths);
        return take_units(owner, size, alignment);
    }
    if (owner)
        owner->used = size;
    return owner ? owner->zone.address : NULL;
}

void *heap_take(uint64_t size, uint64_t alignment, bool *is_new, int *status) {
    *is_new = false;
    *status = 0;
    if (alignment > heap.alignment) {
        error_set("the heap is aligned to only %s", size_format(heap.alignment).text);
        return NULL;
    }
    char *block = NULL;
    bool small = size <= LARGEST_SMALL && alignment <= LARGEST_SMALL;
    if (size <= heap.capacity - MIN(heap.used, heap.capacity)) {
        size = round_up(size, UNIT);
        for (arena *each = TAILQ_FIRST(&heap.arenas); small && each && !block;
             each = TAILQ_NEXT(each, link))
            block = take_units(each, size, alignment);
        block = block ? block : take_new_arena(size, alignment, small, is_new, status);
    }
    if (block)
        heap.used += size;
    else
        error_set("%s of the heap's %s are in use; raise SHMEM_SYMMETRIC_SIZE",
                  size_format(heap.used).text, size_format(heap.capacity).text);
    return block;
}

uint64_t heap_block_size(const void *block) {
    const arena *owner = arena_at(block);
    if (!owner || (uintptr_t)block % UNIT)
        return 0;
    uint64_t unit = (uint64_t)((const char *)block - owner->zone.address) / UNIT;
    return owner->lengths ? (uint64_t)owner->lengths[unit] * UNIT : unit ? 0 : owner->used;
}

bool heap_grow(void *block, uint64_t size) {
    arena *owner = arena_at(block);
    if (owner->lengths || size > owner->zone.size || size < owner->used ||
        heap.used - owner->used + size > heap.capacity)
        return false;
    heap.used += round_up(size, UNIT) - owner->used;
    owner->used = round_up(size, UNIT);
    return true;
}

void heap_give_back(void *block, bool keep_spare) {
    arena *owner = arena_at(block);
    uint64_t size = heap_block_size(block);
    heap.used -= size;
    owner->used -= size;
    if (owner->lengths) {
        uint32_t unit = (uint32_t)(((char *)block - owner->zone.address) / UNIT);
        owner->lengths[unit] = 0;
        owner->first_free = MIN(owner->first_free, unit);
    }
    if (owner->used)
        return;
    free(owner->lengths);
    owner->lengths = NULL;
    if (keep_spare && owner->zone.size <= LARGEST_SPARE) {
        destroy(heap.spare);
        heap.spare = owner;
    } else {
        destroy(owner);
    }
}

void heap_close(void) {
    for (arena *each = TAILQ_FIRST(&heap.arenas), *next = NULL; each; each = next) {
        next = TAILQ_NEXT(each, link);
        destroy(each);
    }
    if (world.heap)
        munmap(world.heap, world.heap_span);
    free(heap.by_granule);
    fd_close(&heap.fd);
    heap = (__typeof__(heap)){.fd = -1};
}
