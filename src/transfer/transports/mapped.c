/* The peer's pool memory is mapped here, and bytes move with plain loads and stores. */
#include "base/copy.h"
#include "base/error.h"
#include "transfer/transport.h"

#include <string.h>

static int attach(carpool_remote *remote) {
    const grant_offer *offer = &remote->offer;
    bool trusted = offer->flags & OFFER_GATE, writable = offer->flags & OFFER_WRITABLE;
    if (!(offer->flags & OFFER_EXTENT))
        return fail(ENOTSUP, trusted ? "the region is not pool memory; use carpool.alloc()"
                                     : "the peer is another user, or on another machine");
    const device *device = device_by_uuid(offer->device);
    if (!device)
        return fail(ENOTSUP, "this process cannot use the device %s", offer->device);
    extent_handle extent = {fd_list_take(&remote->fds), offer->token};
    void *address = NULL;
    int status = 0;
    if (!range_fits(offer->offset, offer->size, INT64_MAX) ||
        (!trusted && (writable || !device->is_sealed(&extent))))
        status = fail(EPROTO, "it offers memory that cannot be trusted");
    else
        status = device->map(&extent, offer->offset, offer->size,
                             writable ? CARPOOL_READ_WRITE : CARPOOL_READ, false, &address);
    device->release(&extent);
    if (status == 0) {
        remote->device = device;
        remote->address = address;
    }
    return status;
}

static void detach(carpool_remote *remote) {
    remote->device->unmap(remote->address, remote->offer.size);
}

static int move(const chunk *chunk) {
    for (const carpool_span *piece = chunk->pieces; piece < chunk->pieces + chunk->count; piece++) {
        char *local = chunk->local + piece->local_offset;
        char *remote = chunk->remote->address + piece->remote_offset;
        char *to = chunk->write ? remote : local, *from = chunk->write ? local : remote;
        if (chunk->streaming)
            copy_streaming(to, from, piece->length);
        else
            memcpy(to, from, piece->length);
    }
    if (chunk->streaming)
        copy_streaming_end();
    return 0;
}

const transport mapped_transport = {"mapped", attach, detach, move};
