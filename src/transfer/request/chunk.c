/* Cutting a request into chunks, and passing a chunk through staging. */
#include "transfer/request/request.h"

#include <string.h>

/* From this size on, stores bypass the cache: such a batch would not stay in a core's own. */
#define STREAMING_BYTES MIB

static void add_piece(chunk *chunk, carpool_span piece) {
    carpool_span *last = chunk->count ? &chunk->pieces[chunk->count - 1] : NULL;
    chunk->size += piece.length;
    if (last && last->local_offset + last->length == piece.local_offset &&
        last->remote_offset + last->length == piece.remote_offset)
        last->length += piece.length;
    else
        chunk->pieces[chunk->count++] = piece;
}

/* Where byte `at` of an item lies. Cuts `length` at the end of its run. */
static uint64_t locate(const side *side, uint64_t index, uint64_t at, uint64_t *length) {
    uint64_t start = side->offset + index * side->stride;
    if (!side->run_size)
        return start + at;
    *length = MIN(*length, side->run_size - at % side->run_size);
    return start + at / side->run_size * side->run_stride + at % side->run_size;
}

void request_cut_chunk(const carpool_request *request, cursor *at, uint64_t limit, chunk *chunk) {
    const layer *layer = chunk->layer = &request->layers[at->layer];
    chunk->local = layer->local->address;
    chunk->remote = layer->remote;
    chunk->write = request->write;
    chunk->streaming = request->size >= STREAMING_BYTES;
    chunk->size = chunk->count = 0;
    while (chunk->size < limit && chunk->count < CHUNK_PIECES && at->item < request->item_count) {
        const carpool_span *item = &request->items[at->item];
        uint64_t byte = at->byte, left = item->length * layer->unit - byte;
        carpool_span piece = {.length = MIN(left, limit - chunk->size)};
        piece.local_offset = locate(&layer->near, item->local_offset, byte, &piece.length);
        piece.remote_offset = locate(&layer->far, item->remote_offset, byte, &piece.length);
        add_piece(chunk, piece);
        at->byte = piece.length < left ? byte + piece.length : 0;
        at->item += piece.length == left;
    }
    if (at->item == request->item_count)
        *at = (cursor){.layer = at->layer + 1};
}

void request_take_chunk(carpool_request *request, uint64_t limit, chunk *chunk) {
    request_cut_chunk(request, &request->next, limit, chunk);
    request->left -= MIN(request->left, chunk->size);
}

void chunk_list_orders(const chunk *chunk, copy_order *orders) {
    for (size_t i = 0; i < chunk->count; i++) {
        const carpool_span *piece = &chunk->pieces[i];
        char *near = chunk->local + piece->local_offset;
        char *far = chunk->remote->address + piece->remote_offset;
        orders[i] =
            (copy_order){chunk->write ? far : near, chunk->write ? near : far, piece->length};
    }
}

void chunk_redirect(chunk *chunk, char *piece, struct iovec parts[CHUNK_PIECES]) {
    uint64_t at = 0;
    for (size_t i = 0; i < chunk->count; i++) {
        carpool_span *span = &chunk->pieces[i];
        parts[i] = (struct iovec){chunk->local + span->local_offset, span->length};
        span->local_offset = at;
        at += span->length;
    }
    chunk->local = piece;
    chunk->streaming &= chunk->write;
}

int staging_copy(const device *card, const struct iovec *parts, size_t count, char *piece,
                 bool gather) {
    copy_order orders[CHUNK_PIECES];
    size_t order_count = 0;
    for (size_t i = 0; i < count; piece += parts[i++].iov_len) {
        char *part = parts[i].iov_base;
        if (i && (char *)parts[i - 1].iov_base + parts[i - 1].iov_len == part)
            orders[order_count - 1].size += parts[i].iov_len;
        else
            orders[order_count++] =
                (copy_order){gather ? piece : part, gather ? part : piece, parts[i].iov_len};
    }
    for (size_t i = 0; !card && i < order_count; i++)
        memcpy(orders[i].to, orders[i].from, orders[i].size);
    return card ? reach_scatter(card, orders, order_count, true) : 0;
}
