/* The part of reach.h by which one process maps another's memory on a card. */
#include "device/driver.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

int reach_map(const device *card, extent_handle *extent, void *address, uint64_t size,
              bool writable) {
    int status = 0;
    VISIT(card, status, card_import_and_map(card, 0, extent, address, size, writable));
    return status;
}

int reach_ipc_export(const device *card, char *address, uint64_t size, ipc_handle *handle,
                     uint64_t *offset) {
    if (!card->kind->driver->ipc_export)
        return fail(ENOTSUP, "only pool memory on %s can be mapped by a peer", card->name);
    void *base = NULL;
    uint64_t whole = 0;
    int status = 0;
    VISIT(card, status, driver->ipc_export(address, handle, &base, &whole));
    *offset = (uintptr_t)address - (uintptr_t)base;
    return status == 0 && !range_fits(*offset, size, whole)
               ? fail(ENOTSUP, "it spans several allocations")
               : status;
}

/* Some drivers open a handle only once in a context, and one allocation may hold many regions. */
typedef struct opening {
    LIST_ENTRY(opening) link;
    const device *card;
    ipc_handle handle;
    void *base;
    unsigned references;
} opening;

static LIST_HEAD(, opening) openings;
static pthread_mutex_t openings_lock = PTHREAD_MUTEX_INITIALIZER;

static int open_afresh(const device *card, const ipc_handle *handle, opening **made) {
    void *base = NULL;
    opening *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    int status = 0;
    VISIT(card, status, driver->ipc_open(handle, &base));
    if (status != 0) {
        free(fresh);
        return status;
    }
    *fresh = (opening){.card = card, .handle = *handle, .base = base};
    LIST_INSERT_HEAD(&openings, fresh, link);
    *made = fresh;
    return 0;
}

int reach_ipc_open(const device *card, const ipc_handle *handle, void **base) {
    if (!card->kind->driver->ipc_open)
        return fail(ENOTSUP, "%s cannot map it", card->name);
    pthread_mutex_lock(&openings_lock);
    opening *found = LIST_FIRST(&openings);
    while (found && (found->card != card || memcmp(&found->handle, handle, sizeof *handle) != 0))
        found = LIST_NEXT(found, link);
    int status = found ? 0 : open_afresh(card, handle, &found);
    if (found) {
        found->references++;
        *base = found->base;
    }
    pthread_mutex_unlock(&openings_lock);
    return status;
}

void reach_ipc_close(const device *card, void *base) {
    pthread_mutex_lock(&openings_lock);
    opening *found = LIST_FIRST(&openings);
    while (found && (found->card != card || found->base != base))
        found = LIST_NEXT(found, link);
    if (found && --found->references == 0) {
        TIDY(card, driver->ipc_close(base));
        LIST_REMOVE(found, link);
        free(found);
    }
    pthread_mutex_unlock(&openings_lock);
}

static int list_pieces(const device *card, char *address, const char *end, mapped_piece **pieces,
                       size_t *count) {
    for (size_t capacity = 0; address < end; ++*count) {
        if (*count == capacity) {
            mapped_piece *grown = reallocarray(*pieces, capacity = 2 * capacity + 8, sizeof *grown);
            if (!grown)
                return fail_no_memory();
            *pieces = grown;
        }
        mapped_piece *next = *pieces + *count;
        extent_handle extent = NO_EXTENT;
        if (!card->kind->driver->retain(address, next, &extent))
            return *count ? fail(ENOTSUP, "it spans several allocations") : 0;
        card->operations->release(card, &extent);
        address = next->address + next->size;
    }
    return 0;
}

int reach_list_pieces(const device *card, char *address, uint64_t size, mapped_piece **pieces,
                      size_t *count) {
    int status = 0;
    *pieces = NULL;
    *count = 0;
    if (card->kind->driver->retain)
        VISIT(card, status, list_pieces(card, address, address + size, pieces, count));
    if (status < 0 || !*count) {
        free(*pieces);
        *pieces = NULL;
        *count = 0;
    }
    return status;
}

static int export_piece(const device *card, mapped_piece piece, extent_handle *copy) {
    mapped_piece now = {0};
    extent_handle extent = NO_EXTENT;
    int status = 0;
    if (!card->kind->driver->retain(piece.address, &now, &extent) || now.address != piece.address ||
        now.size != piece.size)
        status = fail(ENOTSUP, "its allocator has mapped it anew since it was registered");
    else if (card->operations->export(card, &extent, true, 0, copy) < 0)
        status = fail_while(-ENOTSUP, "its allocator made it unfit for sharing by an fd");
    card->operations->release(card, &extent);
    return status;
}

int reach_export_piece(const device *card, mapped_piece piece, extent_handle *copy) {
    int status = 0;
    VISIT(card, status, export_piece(card, piece, copy));
    return status;
}
