/* Mapping memory that the peer's program has itself put together from many handles, as PyTorch's
 * expandable segments are. There can be thousands, so their fds are asked for one at a time. */
#include "base/fork.h"
#include "base/text.h"
#include "transfer/link/limits.h"
#include "transfer/transports/mapped/mapped.h"

#include <stdlib.h>
#include <string.h>

#define TIME_FOR_A_PIECE (10 * SECOND)
#define MOST_PIECES (1 << 20)

static int export_piece(const grant *grant, uint64_t index, extent_handle *copy, uint64_t *size) {
    const lending *lending = grant ? lending_of(grant->region) : NULL;
    if (!lending || grant->gate == &grant->own_gate || index >= lending->offer.extent ||
        !lending->pieces || gate_ticket(grant->gate) & TICKET_CLOSED)
        return fail(ESTALE, "the region has gone");
    *size = lending->pieces[index].size;
    return reach_export_piece(grant->region->card, lending->pieces[index], copy);
}

bool on_ask_piece(carpool_peer *peer, frame *asked) {
    extent_handle copy = NO_EXTENT;
    frame_header header = {.kind = FRAME_PIECE, .grant = asked->header.grant};
    int status =
        export_piece(grant_find(peer, header.grant), asked->header.value, &copy, &header.value);
    if (status == 0 && !fd_is_spare(copy.fd, !peer->buffered))
        status = fail(EMFILE, "too few files are left; raise 'ulimit -n'");
    header.status = (uint16_t)-status;
    header.size = status < 0 ? (uint32_t)strlen(carpool_error()) : 0;
    frame *answer =
        status < 0 ? link_send(peer, header, carpool_error()) : link_queue(peer, header);
    if (answer && status == 0)
        fd_list_add(&answer->fds, copy.fd);
    else
        fd_close(&copy.fd);
    return true;
}

bool on_piece(carpool_peer *peer, frame *frame) {
    carpool_remote *remote = remote_find(peer, frame->header.grant);
    if (!remote || !mapping_of(remote)->awaits_piece)
        return true; /* it has given up */
    mapping_of(remote)->awaits_piece = false;
    mapping_of(remote)->piece = frame->header;
    fd_list_close(&remote->fds);
    remote->fds = frame->fds;
    frame->fds = (fd_list){0};
    text_format(remote->reason, sizeof remote->reason, "%.*s", (int)frame->header.size,
                (const char *)frame->body);
    text_make_printable(remote->reason);
    bell_ring(&remotes_of(peer)->bell);
    return true;
}

static int fetch(carpool_remote *remote, uint64_t index, extent_handle *extent, uint64_t *size) {
    carpool_peer *peer = remote->peer;
    mapping *own = mapping_of(remote);
    instant deadline = clock_now() + TIME_FOR_A_PIECE;
    int status = 0;
    own->awaits_piece = true;
    link_send(peer, (frame_header){.kind = FRAME_ASK_PIECE, .grant = remote->id, .value = index},
              NULL);
    while (status == 0 && own->awaits_piece && remote->listed)
        status = engine_wait(peer->engine, &remotes_of(peer)->bell, deadline);
    bool answered = !own->awaits_piece;
    own->awaits_piece = false;
    if (!answered)
        return status == -EINTR ? status : fail(ENOTSUP, "it does not answer");
    if (own->piece.status)
        return fail(ENOTSUP, "on its side: %s", remote->reason);
    extent->fd = fd_list_take(&remote->fds);
    *size = own->piece.value;
    return extent->fd < 0 ? fail(EMFILE, "too many open files; raise 'ulimit -n'") : 0;
}

/* A mapping keeps its memory without the handle. */
static int map_next(carpool_remote *remote, loan *loan, uint64_t *mapped) {
    extent_handle extent = NO_EXTENT;
    uint64_t size = 0;
    int status = fetch(remote, loan->piece_count, &extent, &size);
    engine_release(remote->peer->engine);
    if (status == 0)
        status = range_fits(*mapped, size, loan->size)
                     ? reach_map(loan->card, &extent, (char *)loan->base + *mapped, size,
                                 remote->offer.flags & OFFER_WRITABLE)
                     : fail(EPROTO, "it offers memory that cannot be trusted");
    loan->card->operations->release(loan->card, &extent);
    engine_lock(remote->peer->engine);
    if (status == 0)
        *mapped += loan->piece_sizes[loan->piece_count++] = size;
    return status;
}

int pieces_map(carpool_remote *remote, loan *loan) {
    const grant_offer *offer = &remote->offer;
    carpool_engine *engine = remote->peer->engine;
    if (!offer->extent || offer->extent > MOST_PIECES ||
        !range_fits(offer->offset, offer->size, offer->extent_size))
        return fail(EPROTO, "it offers memory that cannot be trusted");
    if (!(loan->piece_sizes = calloc(offer->extent, sizeof *loan->piece_sizes)))
        return fail_no_memory();
    engine_release(engine);
    int status =
        loan->card->operations->reserve(loan->card, loan->size = offer->extent_size, &loan->base);
    engine_lock(engine);
    uint64_t mapped = 0;
    while (status == 0 && loan->piece_count < offer->extent)
        status = map_next(remote, loan, &mapped);
    if (status == 0 && mapped != loan->size)
        status = fail(EPROTO, "it offers memory that cannot be trusted");
    if (status != 0) {
        engine_release(engine);
        pieces_unmap(loan);
        engine_lock(engine);
    }
    return status;
}

void pieces_unmap(loan *loan) {
    const device *card = loan->card;
    char *at = loan->base;
    for (size_t i = 0; i < loan->piece_count; at += loan->piece_sizes[i++])
        card->operations->unmap(card, at, loan->piece_sizes[i]);
    if (loan->base)
        card->operations->unreserve(card, loan->base, loan->size);
    free(loan->piece_sizes);
    loan->piece_sizes = NULL;
}
