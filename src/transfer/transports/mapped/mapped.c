/* The peer's pool memory is mapped here, and bytes move with plain loads and stores; or, on a card,
 * by its own copies. */
#include "transfer/transports/mapped/mapped.h"
#include "base/copy.h"
#include "base/fork.h"
#include "device/host.h"

#include <string.h>
#include <sys/stat.h>

#define PREFETCH_BYTES 512
#define UNMAP_STEP (256 * MIB)
#define POPULATE_STEP (32 * MIB)
#define BYTES_PER_TABLE_BYTE 512 /* at worst, with small pages */
#define FEW_TABLES (8 * MIB)

/* These count the bytes of peers' memory whose page tables were made ahead of use. */
static budget *populated_in(const carpool_engine *engine) {
    return STATE_OF(OF_ENGINE, engine, mapped_transport.service);
}

static uint64_t *populated_for(const carpool_peer *peer) {
    return STATE_OF(OF_LINK, peer, mapped_transport.service);
}

static void start(carpool_engine *engine) {
    *populated_in(engine) = (budget){.total = 1024 * GIB, .little = 64 * GIB};
}

/* Another user gets only a whole segment that nobody can change. */
static int offer(const grant *grant, grant_offer *offer, fd_list *fds) {
    const carpool_region *region = grant->region;
    bool trusted = offer->flags & OFFER_GATE;
    if (region->card && trusted)
        loan_offer(region, offer);
    if (region->card || !region->pin.device || !grant->peer->connection.local ||
        region->pin.access == CARPOOL_COPY_ON_WRITE ||
        !(trusted || pin_is_sealed_whole(&region->pin)))
        return 0;
    int fd = -1, status = pin_export(&region->pin, region->peers_write, &fd, &offer->offset);
    fd_list_add(fds, fd);
    offer->flags |= OFFER_EXTENT;
    return status;
}

static bool is_backed(int fd, uint64_t size) {
    struct stat facts;
    return fstat(fd, &facts) == 0 && (uint64_t)facts.st_blocks * S_BLKSIZE >= size;
}

static int attach(carpool_remote *remote, instant deadline) {
    (void)deadline;
    const grant_offer *offer = &remote->offer;
    if ((offer->flags & OFFER_ON_CARD) && (offer->flags & OFFER_GATE))
        return loan_map(remote);
    bool trusted = offer->flags & OFFER_GATE, writable = offer->flags & OFFER_WRITABLE;
    if ((offer->flags & (OFFER_EXTENT | OFFER_ON_CARD)) != OFFER_EXTENT)
        return fail(ENOTSUP, trusted ? "the region is not pool memory; use carpool.alloc()"
                                     : "the peer is another user, or on another machine");
    int fd = fd_list_take(&remote->fds);
    void *address = NULL;
    int status = 0;
    engine_release(remote->peer->engine);
    if (!range_fits(offer->offset, offer->size, INT64_MAX) ||
        offer->offset % sizeof(uint64_t) != offer->misalignment ||
        (!trusted && (writable || !host_is_sealed(fd))))
        status = fail(EPROTO, "it offers memory that cannot be trusted");
    else
        status = host_map_part(fd, offer->offset, offer->size,
                               writable ? CARPOOL_READ_WRITE : CARPOOL_READ, &address);
    bool backed = !(offer->flags & OFFER_ELASTIC) && is_backed(fd, offer->size);
    fd_close(&fd);
    engine_lock(remote->peer->engine);
    mapping_of(remote)->is_backed = backed && status == 0;
    if (status == 0)
        remote->address = address;
    return status;
}

/* Past a control group's limit the kernel kills instead of refusing, so look first. */
static bool has_room_for_tables(uint64_t size) {
    uint64_t tables = size / BYTES_PER_TABLE_BYTE, total = 0, available = UINT64_MAX;
    if (tables >= FEW_TABLES)
        host_measure(&total, &available);
    return tables <= available / 2;
}

/* In steps, because a fence waits for each. */
static void populate(carpool_remote *remote) {
    carpool_peer *peer = remote->peer;
    uint64_t size = remote->offer.size;
    if (!mapping_of(remote)->is_backed || mapping_of(remote)->populated ||
        !budget_admits(populated_in(peer->engine), *populated_for(peer), size))
        return;
    mapping_of(remote)->populated = size;
    *populated_for(peer) += size;
    populated_in(peer->engine)->used += size;
    remote->active++;
    engine_release(peer->engine);
    size = has_room_for_tables(size) ? size : 0;
    for (uint64_t at = 0; at < size; at += POPULATE_STEP) {
        uint32_t ticket = gate_ticket(remote->gate);
        if (!gate_enter(remote->gate, ticket))
            break;
        host_populate(remote->address + at, MIN(POPULATE_STEP, size - at));
        gate_leave(remote->gate, ticket);
    }
    engine_lock(remote->peer->engine);
    remote->active--;
    remote_settle(remote);
}

/* In steps, because each holds up the threads of this process that map or allocate memory. */
static void unmap_host_memory(char *address, uint64_t size) {
    do {
        uint64_t step = MIN(size, UNMAP_STEP - (uintptr_t)address % UNMAP_STEP);
        host_unmap_part(address, step);
        address += step;
        size -= step;
    } while (size);
}

static void detach(carpool_remote *remote) {
    if (remote->card) {
        loan_unmap(remote);
        return;
    }
    engine_step_out(remote->peer->engine);
    unmap_host_memory(remote->address, remote->offer.size);
    engine_lock(remote->peer->engine);
    populated_in(remote->peer->engine)->used -= mapping_of(remote)->populated;
    *populated_for(remote->peer) -= mapping_of(remote)->populated;
    mapping_of(remote)->populated = 0;
}

static char *side_of(const chunk *chunk, size_t piece, bool remote) {
    return remote ? chunk->remote->address + chunk->pieces[piece].remote_offset
                  : chunk->local + chunk->pieces[piece].local_offset;
}

static int move_on_card(const chunk *chunk) {
    copy_order orders[CHUNK_PIECES];
    chunk_list_orders(chunk, orders);
    return reach_scatter(chunk->remote->card, orders, chunk->count,
                         chunk->layer->local->card != chunk->remote->card);
}

static int move(const chunk *chunk) {
    if (chunk->remote->card)
        return move_on_card(chunk);
    for (size_t i = 0; i < chunk->count; i++) {
        /* The processor's own prefetcher cannot guess where the next block is. */
        size_t ahead = i + 1 < chunk->count ? MIN(chunk->pieces[i + 1].length, PREFETCH_BYTES) : 0;
        for (size_t at = 0; at < ahead; at += 64)
            __builtin_prefetch(side_of(chunk, i + 1, !chunk->write) + at);
        char *to = side_of(chunk, i, chunk->write), *from = side_of(chunk, i, !chunk->write);
        if (chunk->streaming)
            copy_streaming(to, from, chunk->pieces[i].length);
        else
            memcpy(to, from, chunk->pieces[i].length);
    }
    if (chunk->streaming)
        copy_streaming_end();
    return 0;
}

transport mapped_transport = {
    .service = {.sizes = {[OF_ENGINE] = sizeof(budget),
                          [OF_LINK] = sizeof(uint64_t),
                          [OF_REGION] = sizeof(lending),
                          [OF_REMOTE] = sizeof(mapping)},
                .handlers = {[FRAME_ASK_PIECE] = on_ask_piece, [FRAME_PIECE] = on_piece},
                .start = start},
    .name = "mapped",
    .stays_on_machine = true,
    .maps = true,
    .chunk_limit = WORKER_CHUNK,
    .prepare = loan_prepare,
    .offer = offer,
    .withdraw = loan_withdraw,
    .attach = attach,
    .warm_up = populate,
    .detach = detach,
    .submit = workers_submit,
    .move = move,
};

void *carpool_private_remote_mapping(const carpool_remote *remote, const char *card,
                                     bool *takes_atomics) {
    *takes_atomics = remote->has_card_atomics;
    return remote->transport == &mapped_transport && remote->card &&
                   strcmp(remote->card->uuid, card) == 0
               ? remote->address
               : NULL;
}
