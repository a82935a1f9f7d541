/* The ordinary allocator, with its handles for other processes. */
#include "card.h"

#include <stdlib.h>
#include <string.h>

#define READ_AND_WRITE 3
#define ANYONE 1

typedef struct allocation {
    LIST_ENTRY(allocation) link;
    char *base;
    uint64_t asked;
    card_extent *extent;
} allocation;

static LIST_HEAD(, allocation) allocations;
static bool has_peer[CARDS]; /* by ordinal: the other card reaches its allocations */

bool card_reaches(int ordinal, int other) {
    return card_at(ordinal) != card_at(other) && !getenv("CARPOOL_DOUBLE_APART");
}

verdict card_allow_peer(int ordinal, int other) {
    if (!card_reaches(ordinal, other))
        return card_violation("peer access is enabled between cards that reach each other");
    has_peer[other] = true;
    const allocation *each = NULL;
    LIST_FOREACH(each, &allocations, link)
        if (each->extent->label->card == card_at(other))
            card_protect(each->base, 0, ordinal, READ_AND_WRITE);
    return CARD_OK;
}

static verdict map_whole(card_extent *extent, int ordinal, uint64_t asked, void **base) {
    allocation *fresh = malloc(sizeof *fresh);
    uint64_t size = extent->label->size;
    if (!fresh || card_reserve(size, base) || card_map(*base, size, extent, READ_AND_WRITE))
        abort();
    *fresh = (allocation){.base = *base, .asked = asked, .extent = extent};
    LIST_INSERT_HEAD(&allocations, fresh, link);
    if (has_peer[ordinal])
        card_protect(*base, size, !ordinal, READ_AND_WRITE);
    verdict result = card_protect(*base, size, ordinal, READ_AND_WRITE);
    if (result)
        card_free(*base, extent->imported);
    return result;
}

verdict card_allocate(int ordinal, uint64_t size, void **address) {
    card_extent *extent = NULL;
    verdict result = card_create(ordinal, round_up(size, CARD_PAGE), &extent);
    return result || !extent ? result : map_whole(extent, ordinal, size, address);
}

static allocation *find(const void *address) {
    allocation *each = LIST_FIRST(&allocations);
    while (each && (uintptr_t)address - (uintptr_t)each->base >= each->extent->label->size)
        each = LIST_NEXT(each, link);
    return each;
}

verdict card_free(void *address, bool imported) {
    allocation *found = find(address);
    if (!found || found->base != address || found->extent->imported != imported)
        return card_violation("an allocation is freed whole, by the call for its kind");
    verdict result = card_unmap(address, 0) ?: card_unreserve(address, 0) ?: card_release(found->extent);
    LIST_REMOVE(found, link);
    free(found);
    return result;
}

verdict card_find_allocation(const void *address, void **base, size_t *size) {
    card_mapping found;
    if (!card_find_mapping(address, &found))
        return CARD_FAULT;
    *base = found.address;
    *size = found.size;
    return CARD_OK;
}

bool card_is_ordinary(const void *address) {
    return find(address);
}

bool card_overruns(const void *address, uint64_t size) {
    const allocation *found = find(address);
    return found && !range_fits((uintptr_t)address - (uintptr_t)found->base, size, found->asked);
}

verdict card_ipc_export(const void *base, char handle[64]) {
    const allocation *found = find(base);
    if (!found) /* it may have been mapped by the program */
        return CARD_FORBIDDEN;
    if (found->base != base || found->extent->imported)
        return card_violation("a handle is made for the start of one's own allocation");
    card_label *label = found->extent->label;
    label->exported = true;
    memcpy(memset(handle, 0, 64), &label->token, sizeof label->token);
    return card_allow(label->token, ANYONE);
}

verdict card_ipc_open(int ordinal, const char handle[64], void **base) {
    uint64_t token = 0;
    card_extent *extent = NULL;
    memcpy(&token, handle, sizeof token);
    verdict result = card_import_token(token, ANYONE, &extent);
    return result || !extent ? result : map_whole(extent, ordinal, extent->label->size, base);
}
