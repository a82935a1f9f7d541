#include "transfer/request/pages.h"

#include "transfer/link/limits.h"
#include "transfer/request/replies.h"

#include <stdlib.h>

#define RANGES_IN_A_CHECK ((size_t)16 * CHUNK_PIECES)
#define ONE_FRAME (32 * KIB)

typedef struct page_check {
    flight flight;
    const layer *layer;
    frame_range ranges[RANGES_IN_A_CHECK];
} page_check;

static request_queue *queue_of(const carpool_peer *peer) {
    return STATE_OF(OF_LINK, peer, page_check_service);
}

static bool chunk_has_pages(const chunk *chunk, const page_set *set, bool remote) {
    for (const carpool_span *each = chunk->pieces; each < chunk->pieces + chunk->count; each++)
        if (!page_set_covers(set, remote ? each->remote_offset : each->local_offset, each->length))
            return false;
    return true;
}

bool chunk_has_remote_pages(const chunk *chunk) {
    return chunk_has_pages(chunk, &chunk->remote->pages, true);
}

bool region_has_pages(const carpool_region *region, const frame_range *ranges, size_t count) {
    for (size_t i = 0; region->pin.pages.bits && i < count; i++)
        if (!page_set_has_all(&region->pin.pages, ranges[i].offset, ranges[i].length))
            return false;
    return true;
}

/* The first layer that lacks a page on that side, or NULL. */
static const layer *find_lack(const carpool_request *request, bool remote) {
    for (size_t i = 0; request->item_count && i < request->layer_count; i++) {
        const layer *layer = &request->layers[i];
        const page_set *set = remote ? &layer->remote->pages : &layer->local->pin.pages;
        chunk chunk;
        for (cursor at = {.layer = i}; set->bits && at.layer == i;) {
            request_cut_chunk(request, &at, UINT64_MAX, &chunk);
            if (!chunk_has_pages(&chunk, set, remote))
                return layer;
        }
    }
    const layer *word = &request->layers[request->layer_count];
    return remote && request->signals &&
                   !page_set_covers(&word->remote->pages, request->atomic.offset,
                                    request->atomic.width)
               ? word
               : NULL;
}

void request_check_local_pages(carpool_request *request) {
    if (find_lack(request, false))
        request_fail(request, EFAULT, "a page of the local region is not committed");
}

static bool must_ask(const layer *layer) {
    return layer->remote->offer.flags & OFFER_ELASTIC && !layer->remote->pages.bits;
}

/* The owner refuses such a frame whole. */
static bool is_one_frame(const carpool_request *request) {
    const layer *only = request->layers;
    if (request->all_layers != 1 || !request->layer_count)
        return request->all_layers == 1;
    return only->remote->transport->small_limit && !request->bulk && request->size <= ONE_FRAME &&
           request->item_count <= CHUNK_PIECES && !only->near.run_size && !only->far.run_size;
}

/* Moves on to the next layer whose owner must be asked. */
static void skip_known_layers(carpool_request *request) {
    cursor *at = &request->next_check;
    while (at->layer < request->all_layers &&
           (!must_ask(&request->layers[at->layer]) ||
            (at->layer < request->layer_count && !request->item_count)))
        at->layer++;
}

void request_check_pages(carpool_request *request) {
    const layer *lacking = find_lack(request, true);
    if (lacking)
        request_fail_refused(request, lacking, EFAULT);
    else
        request_check_local_pages(request);
    skip_known_layers(request);
    request->asks_for_pages =
        request->next_check.layer < request->all_layers && !is_one_frame(request);
}

void page_checks_submit(carpool_request *request) {
    bool has_more = request->next_check.layer < request->all_layers;
    if (request_enqueue(request, has_more ? queue_of(request->peer) : NULL) && has_more)
        link_schedule(request->peer);
}

/* Ranges with no whole page between them are asked about as one. */
static size_t add_range(page_check *check, size_t count, frame_range range) {
    uint64_t page = check->layer->remote->pages.page_size;
    frame_range *last = count ? &check->ranges[count - 1] : NULL;
    if (!last || range.offset < last->offset ||
        range.offset - last->offset >= last->length + page) {
        check->ranges[count] = range;
        return count + 1;
    }
    last->length = MAX(last->length, range.offset + range.length - last->offset);
    return count;
}

/* Takes the next ranges that are of one remote. */
static size_t list_ranges(carpool_request *request, page_check *check) {
    cursor *at = &request->next_check;
    size_t count = 0;
    chunk chunk;
    while (at->layer < request->all_layers && count + CHUNK_PIECES <= RANGES_IN_A_CHECK &&
           request->layers[at->layer].remote == check->layer->remote) {
        if (at->layer == request->layer_count) {
            at->layer++;
            return add_range(check, count,
                             (frame_range){request->atomic.offset, request->atomic.width});
        }
        request_cut_chunk(request, at, UINT64_MAX, &chunk);
        for (const carpool_span *each = chunk.pieces; each < chunk.pieces + chunk.count; each++)
            count = add_range(check, count, (frame_range){each->remote_offset, each->length});
    }
    return count;
}

static bool take_reply(const flight *flight, const frame *reply) {
    carpool_request *request = flight->request;
    if (reply->header.status && !request->status)
        request_fail_refused(request, ((const page_check *)flight)->layer, reply->header.status);
    if (request->pending == 1 && request->next_check.layer == request->all_layers)
        request->asks_for_pages = false;
    return reply->header.size == 0;
}

static bool next_frame(carpool_peer *peer) {
    carpool_request *request = request_first_live(queue_of(peer));
    if (!request || !replies_have_room(peer))
        return false;
    page_check *check = malloc(sizeof *check);
    if (!check) {
        request_fail(request, ENOMEM, "the process is out of memory");
        return true;
    }
    check->layer = &request->layers[request->next_check.layer];
    size_t count = list_ranges(request, check), size = count * sizeof(frame_range);
    skip_known_layers(request);
    frame_header header = {FRAME_CHECK_PAGES, .size = (uint32_t)size,
                           .grant = check->layer->remote->id, .count = count};
    frame *frame = link_send(peer, header, check->ranges);
    if (!frame) {
        free(check);
        request_fail_disconnected(request);
        return false;
    }
    frame->paced = peer->paced_queued = true;
    check->flight = (flight){.request = request, .size = sizeof *check, .take_reply = take_reply};
    replies_await(&check->flight);
    request_advance(request);
    return true;
}

static uint16_t judge(const grant *grant, const frame_range *ranges, size_t count) {
    if (!grant || gate_ticket(grant->gate) & TICKET_CLOSED)
        return ESTALE;
    for (size_t i = 0; i < count; i++)
        if (!range_fits(ranges[i].offset, ranges[i].length, grant->region->size))
            return EINVAL;
    return region_has_pages(grant->region, ranges, count) ? 0 : EFAULT;
}

static bool on_check(carpool_peer *peer, frame *frame) {
    const frame_header *header = &frame->header;
    if (header->count > RANGES_IN_A_CHECK || header->size < header->count * sizeof(frame_range))
        return false;
    uint16_t status =
        judge(grant_find(peer, header->grant), (const frame_range *)frame->body, header->count);
    link_send(peer, (frame_header){.kind = FRAME_REPLY, .status = status}, NULL);
    return true;
}

static void open_link(carpool_peer *peer) {
    TAILQ_INIT(queue_of(peer));
}

service page_check_service = {.sizes[OF_LINK] = sizeof(request_queue),
                              .handlers[FRAME_CHECK_PAGES] = on_check,
                              .open_link = open_link,
                              .next_frame = next_frame};
