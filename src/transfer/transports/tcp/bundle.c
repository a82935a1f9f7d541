/* Bundles: frames of small accesses that need no request at one end, and no reply from the other.
 * See base/private.h. */
#include "base/copy.h"
#include "base/private.h"
#include "transfer/link/limits.h"
#include "transfer/link/muting.h"
#include "transfer/link/progress.h"
#include "transfer/transports/tcp/tcp.h"

#include <string.h>

#define BACKLOG (OWN_BUFFERS / 4)

typedef STAILQ_HEAD(receipt_queue, receipt) receipt_queue;

extern service bundle_service;

/* Those that this side's bundles await. */
static receipt_queue *receipts_of(const carpool_peer *peer) {
    return STATE_OF(OF_LINK, peer, bundle_service);
}

uint64_t carpool_private_remote_grant(const carpool_remote *remote) {
    bool is_reached = (remote->peer->flags_of_both & HELLO_BUNDLES) &&
                      !(remote->offer.flags & (OFFER_ON_CARD | OFFER_SUSPENDS)) &&
                      remote_atomics(remote) == &tcp_transport;
    return is_reached ? remote->id : 0;
}

static int send_frame(carpool_peer *peer, frame_header header, struct iovec body, receipt *wanted) {
    int status = 0;
    engine_lock(peer->engine);
    if (!STAILQ_EMPTY(&peer->output) && peer->buffered > BACKLOG)
        status = -EAGAIN;
    else if (!link_send_now(peer, header, &body, 1))
        status =
            fail(ECONNRESET, "the connection to %s has ended: %s", peer->address, peer->end_reason);
    else if (wanted)
        STAILQ_INSERT_TAIL(receipts_of(peer), wanted, link);
    engine_release(peer->engine);
    return status;
}

int carpool_private_bundle_send(carpool_peer *peer, struct iovec entries, receipt *wanted) {
    return send_frame(peer, (frame_header){FRAME_BUNDLE, .value = wanted != NULL}, entries, wanted);
}

int carpool_private_bundle_put(carpool_peer *peer, uint64_t grant, uint64_t offset,
                               struct iovec bytes) {
    return send_frame(peer, (frame_header){FRAME_LARGE_PUT, .grant = grant, .value = offset}, bytes,
                      NULL);
}

static void deliver_first(carpool_peer *peer, const char *failure) {
    receipt *first = STAILQ_FIRST(receipts_of(peer));
    STAILQ_REMOVE_HEAD(receipts_of(peer), link);
    first->failure = failure;
    atomic_store_explicit(&first->has_come, true, memory_order_release);
}

static void open_link(carpool_peer *peer) {
    STAILQ_INIT(receipts_of(peer));
}

static void end_link(carpool_peer *peer) {
    while (!STAILQ_EMPTY(receipts_of(peer)))
        deliver_first(peer, peer->end_reason);
}

static char *place_receipt(carpool_peer *peer, const frame_header *header) {
    const receipt *first = STAILQ_FIRST(receipts_of(peer));
    return first && first->size == header->size ? first->fetched : NULL;
}

static bool on_receipt(carpool_peer *peer, frame *frame) {
    const receipt *first = STAILQ_FIRST(receipts_of(peer));
    if (frame->header.status) {
        link_abandon(peer, frame->header.status == ESTALE
                               ? "it refused an access to memory that it has freed"
                               : "it refused an access");
        return true;
    }
    if (!first || first->size != frame->header.size)
        return false;
    deliver_first(peer, NULL);
    muting_note_frame(peer, false);
    return true;
}

/* This and the functions that apply entries give an errno, or 0. */
static uint16_t judge(carpool_peer *peer, uint64_t grant, bool writes, frame_range range,
                      carpool_region **region) {
    uint16_t refusal =
        access_judge(peer, &(frame_header){.grant = grant}, writes, &range, 1, region);
    return refusal ?: !*region || (*region)->card ? ENOTSUP : 0;
}

/* Nothing more is applied, so a signal never stands for bytes that did not land. */
static void refuse(carpool_peer *peer, uint16_t refusal) {
    link_send(peer, (frame_header){FRAME_RECEIPT, .status = refusal}, NULL);
    link_abandon(peer, "it asked for an access that it may not make");
}

static char *place_large_put(carpool_peer *peer, const frame_header *header) {
    carpool_region *region = NULL;
    small_catch_up_on_reads(peer);
    uint16_t refusal =
        judge(peer, header->grant, true, (frame_range){header->value, header->size}, &region);
    if (refusal)
        refuse(peer, refusal);
    return refusal ? NULL : region->address + header->value;
}

static bool on_large_put(carpool_peer *peer, frame *frame) {
    muting_note_frame(peer, false);
    return frame->header.size;
}

/* A bundle as it is being applied. */
typedef struct unpacking {
    carpool_peer *peer;
    const char *next, *end;
    uint64_t grant;
    carpool_region *region; /* of that grant, if it has passed for a write */
    struct iovec last_get;  /* which is sent from where it is */
    size_t fetched_size;
    char fetched[RECEIPT_LIMIT];
} unpacking;

static const void *take_bytes(unpacking *it, size_t size) {
    if (size > (size_t)(it->end - it->next))
        return NULL;
    it->next += size;
    return it->next - size;
}

static void *room_to_fetch(unpacking *it, size_t size) {
    if (size > sizeof it->fetched - it->fetched_size)
        return NULL;
    it->fetched_size += size;
    return it->fetched + it->fetched_size - size;
}

static uint16_t find_place(unpacking *it, const bundle_entry *entry, char **place) {
    frame_range range = {entry->offset, entry->length};
    carpool_region *region = it->region;
    if (!region || entry->grant != it->grant || region->pin.pages.bits ||
        !range_fits(range.offset, range.length, region->size)) {
        bool writes = entry->kind == ENTRY_PUT ||
                      (entry->kind != ENTRY_GET && entry->operation != CARPOOL_FETCH);
        uint16_t refusal = judge(it->peer, entry->grant, writes, range, &region);
        if (refusal)
            return refusal;
        it->grant = entry->grant;
        it->region = region->peers_write ? region : NULL;
    }
    *place = region->address + entry->offset;
    return 0;
}

static uint16_t apply_atomic(unpacking *it, const bundle_entry *entry, void *word) {
    bool compares = entry->operation == CARPOOL_COMPARE_SWAP;
    const loose_words *operands = take_bytes(it, (1 + compares) * sizeof(uint64_t));
    if (!operands || entry->operation > CARPOOL_XOR ||
        (entry->length != sizeof(uint32_t) && entry->length != sizeof(uint64_t)))
        return EPROTO;
    void *old = room_to_fetch(it, entry->kind == ENTRY_FETCH ? entry->length : 0);
    if (!old || (uintptr_t)word & (entry->length - 1))
        return EINVAL;
    uint64_t found = word_apply(&(word_change){word, entry->operation, entry->length,
                                               operands[0].of_64, operands[compares].of_64});
    if (entry->kind == ENTRY_FETCH)
        memcpy(old, &found, entry->length);
    return 0;
}

static uint16_t apply_next(unpacking *it) {
    bundle_entry entry;
    const void *bytes = take_bytes(it, sizeof entry);
    if (!bytes)
        return EPROTO;
    memcpy(&entry, bytes, sizeof entry);
    if (entry.kind < ENTRY_PUT || entry.kind > ENTRY_FETCH || !entry.length)
        return EPROTO;
    char *place = NULL;
    uint16_t refusal = find_place(it, &entry, &place);
    if (refusal)
        return refusal;
    if (entry.kind >= ENTRY_UPDATE)
        return apply_atomic(it, &entry, place);
    if (entry.kind == ENTRY_GET && it->next == it->end && entry.length > RECEIPT_LIMIT) {
        it->last_get = (struct iovec){place, entry.length};
        return entry.length > FRAME_DATA_LIMIT ? EPROTO : 0;
    }
    void *to = entry.kind == ENTRY_PUT ? place : room_to_fetch(it, entry.length);
    const void *from = entry.kind == ENTRY_PUT ? take_bytes(it, entry.length) : place;
    if (!to || !from)
        return EPROTO;
    copy_once(to, from, entry.length);
    return 0;
}

static bool on_bundle(carpool_peer *peer, frame *frame) {
    unpacking it; /* of which `fetched` is not worth clearing */
    memset(&it, 0, offsetof(unpacking, fetched));
    it.peer = peer;
    it.next = frame->body;
    it.end = frame->body + frame->header.size;
    small_catch_up_on_reads(peer);
    uint16_t refusal = 0;
    while (!refusal && it.next < it.end)
        refusal = apply_next(&it);
    if (refusal) {
        refuse(peer, refusal);
    } else if (frame->header.value) {
        struct iovec parts[] = {{it.fetched, it.fetched_size}, it.last_get};
        link_send_now(peer, (frame_header){.kind = FRAME_RECEIPT}, parts,
                      it.last_get.iov_len ? 2 : 1);
        progress_expect_more(peer);
    } else {
        muting_note_frame(peer, false);
    }
    return true;
}

service bundle_service = {
    .sizes[OF_LINK] = sizeof(receipt_queue),
    .handlers = {[FRAME_BUNDLE] = on_bundle,
                 [FRAME_LARGE_PUT] = on_large_put,
                 [FRAME_RECEIPT] = on_receipt},
    .placers = {[FRAME_LARGE_PUT] = place_large_put, [FRAME_RECEIPT] = place_receipt},
    .open_link = open_link,
    .end_link = end_link,
};
