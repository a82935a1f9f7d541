/* Address ranges: reservations, the mappings in them, and pinned host memory. */
#include "card.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define READABLE 1
#define WRITABLE 2

typedef struct range {
    LIST_ENTRY(range) link;
    char *address; /* as the device sees it */
    uint64_t size;
    char *bytes;               /* where the simulation has them */
    const card_extent *extent; /* of a mapping */
    int card;
    unsigned access[CARDS];
    bool is_new; /* pinned memory that the driver allocated */
} range;

typedef LIST_HEAD(range_list, range) range_list;

static range_list reservations, mappings, pins;

static bool holds(const char *start, uint64_t size, const void *address) {
    return (uintptr_t)address - (uintptr_t)start < size;
}

static range *find(const range_list *list, const void *address) {
    range *each = LIST_FIRST(list);
    while (each && !holds(each->address, each->size, address) &&
           !(list == &pins && holds(each->bytes, each->size, address)))
        each = LIST_NEXT(each, link);
    return each;
}

static bool overlaps_a_mapping(const char *address, uint64_t size) {
    const range *each = LIST_FIRST(&mappings);
    while (each && !holds(address, size, each->address) &&
           !holds(each->address, each->size, address))
        each = LIST_NEXT(each, link);
    return each;
}

/* The size of the idle mappings that the range consists of, or 0. */
static uint64_t whole_and_idle(const char *address, uint64_t size) {
    uint64_t done = 0;
    do {
        const range *each = find(&mappings, address + done);
        if (!each || each->address != address + done || card_is_in_use(each->bytes, each->size))
            return 0;
        done += each->size;
    } while (done < size);
    return !size || done == size ? done : 0;
}

static void *map_nothing(void *at, uint64_t size) {
    void *address = mmap(at, size, PROT_NONE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
    if (address == MAP_FAILED)
        abort();
    return address;
}

static void add(range_list *list, range value) {
    range *fresh = malloc(sizeof *fresh);
    if (!fresh)
        abort();
    *fresh = value;
    LIST_INSERT_HEAD(list, fresh, link);
    card_objects += list != &mappings;
}

static verdict drop(range *range) {
    card_objects -= !range->extent;
    LIST_REMOVE(range, link);
    free(range);
    return CARD_OK;
}

verdict card_reserve(uint64_t size, void **address) {
    if (!size || size % CARD_PAGE)
        return card_violation("a reservation is whole pages");
    *address = map_nothing(NULL, size);
    add(&reservations,
        (range){.address = *address, .size = size, .bytes = map_nothing(NULL, size)});
    return CARD_OK;
}

verdict card_unreserve(void *address, uint64_t size) {
    range *found = find(&reservations, address);
    if (!found || found->address != address || (size && size != found->size) ||
        overlaps_a_mapping(address, found->size))
        return card_violation("a reservation is freed whole, once it is unmapped");
    munmap(address, found->size);
    munmap(found->bytes, found->size);
    return drop(found);
}

verdict card_map(void *address, uint64_t size, const card_extent *extent, unsigned access) {
    const range *around = find(&reservations, address);
    uint64_t offset = around ? (uint64_t)((char *)address - around->address) : 0;
    if (!around || offset % CARD_PAGE || !range_fits(offset, size, around->size) ||
        overlaps_a_mapping(address, size) || !card_has(extent) || size != extent->label->size)
        return card_violation("a whole handle is mapped at free pages of a reservation");
    range fresh = {.address = address,
                   .size = size,
                   .bytes = around->bytes + offset,
                   .extent = extent,
                   .card = extent->label->card};
    if (mmap(fresh.bytes, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, extent->fd,
             CARD_PAGE) == MAP_FAILED ||
        madvise(fresh.bytes, size, MADV_DONTFORK))
        abort();
    fresh.access[fresh.card] = access;
    add(&mappings, fresh);
    return CARD_OK;
}

bool card_is_mapped(const card_extent *extent) {
    const range *each = LIST_FIRST(&mappings);
    while (each && each->extent != extent)
        each = LIST_NEXT(each, link);
    return each;
}

bool card_find_mapping(const void *address, card_mapping *found) {
    const range *each = find(&mappings, address);
    if (each)
        *found = (card_mapping){each->address, each->size, each->extent, each->card};
    return each;
}

static bool is_visible(int card) {
    bool found = false;
    for (int ordinal = 0; ordinal < CARDS; ordinal++)
        found |= card_at(ordinal) == card;
    return found;
}

/* A process cannot ask whether it reaches a hidden card, so it may try. */
verdict card_protect(void *address, uint64_t size, int ordinal, unsigned access) {
    size = card_at(ordinal) < 0 ? 0 : whole_and_idle(address, size);
    if (!size)
        return card_violation("access is set on whole, idle mappings, for a visible card");
    range *each = NULL;
    LIST_FOREACH(each, &mappings, link) {
        if (!holds(address, size, each->address))
            continue;
        if (each->card != card_at(ordinal) && getenv("CARPOOL_DOUBLE_APART"))
            return REQUIRE(!is_visible(each->card), CARD_FORBIDDEN);
        each->access[card_at(ordinal)] = access;
    }
    return CARD_OK;
}

verdict card_unmap(void *address, uint64_t size) {
    if (!(size = whole_and_idle(address, size)))
        return card_violation("mappings are unmapped whole, once the work on them has ended");
    range *each = NULL, *next = NULL;
    LIST_FOREACH_SAFE(each, &mappings, link, next) {
        if (holds(address, size, each->address)) {
            map_nothing(each->bytes, each->size);
            drop(each);
        }
    }
    return CARD_OK;
}

int card_place_of(const void *address) {
    return find(&reservations, address) ? 1 : find(&pins, address) ? 0 : -1;
}

verdict card_pin(void *address, uint64_t size, bool read_only, bool own_address) {
    if (card_place_of(address) >= 0 || card_place_of((char *)address + size - 1) >= 0 ||
        (uintptr_t)address % 4096)
        return card_violation("pages of the host are pinned once");
    if (!read_only && madvise(address, size, MADV_POPULATE_WRITE))
        return card_violation("memory that is pinned for writing is writable");
    card_pinnings++;
    add(&pins, (range){.address = own_address ? map_nothing(NULL, size) : address,
                       .size = size,
                       .bytes = address,
                       .access = {read_only ? READABLE : READABLE | WRITABLE}});
    return CARD_OK;
}

verdict card_pin_new(uint64_t size, void **address) {
    *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*address == MAP_FAILED)
        return CARD_NO_MEMORY;
    memset(*address, CARD_RUBBISH, size);
    verdict result = card_pin(*address, size, false, false);
    if (result == CARD_OK)
        LIST_FIRST(&pins)->is_new = true;
    return result;
}

verdict card_locate(void *address, void **device_address) {
    const range *found = find(&pins, address);
    if (!found)
        return card_violation("only pinned memory has a device address");
    *device_address = found->address + ((char *)address - found->bytes);
    return CARD_OK;
}

verdict card_unpin(void *address, bool is_new) {
    range *found = find(&pins, address);
    if (!found || found->bytes != address || found->is_new != is_new ||
        card_is_in_use(address, found->size) || msync(address, found->size, MS_ASYNC))
        return card_violation("memory is unpinned as it was pinned, idle and still mapped");
    if (is_new || found->address != found->bytes)
        munmap(found->address, found->size);
    return drop(found);
}

static char *resolve_pinned(const range *pin, const char *address, uint64_t size, unsigned access) {
    const char *start = holds(pin->address, pin->size, address) ? pin->address : pin->bytes;
    uint64_t offset = (uint64_t)(address - start);
    return (*pin->access & access) && range_fits(offset, size, pin->size) ? pin->bytes + offset
                                                                          : NULL;
}

char *card_resolve(int card, const void *address, uint64_t size, bool write) {
    unsigned access = write ? WRITABLE : READABLE;
    const char *start = address, *at = start;
    const range *around = find(&reservations, start), *pin = around ? NULL : find(&pins, start);
    if (!around)
        return pin ? resolve_pinned(pin, start, size, access) : (char *)start;
    if (!range_fits((uint64_t)(start - around->address), size, around->size))
        return NULL;
    do {
        const range *each = find(&mappings, at);
        if (!each || !(each->access[card] & access))
            return NULL;
        at = each->address + each->size;
    } while (at < start + size);
    return around->bytes + (start - around->address);
}
