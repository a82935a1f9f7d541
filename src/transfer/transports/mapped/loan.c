/* Mapping a peer's memory on a card: pool memory through the daemon, and other memory by the
 * vendor's own handles. The card may be one that this process cannot see. */
#include "base/text.h"
#include "transfer/transports/mapped/mapped.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

_Static_assert(sizeof(ipc_handle) == IPC_HANDLE_SIZE, "an offer holds a vendor's handle");

static int offer_pool_memory(const carpool_region *region, grant_offer *offer) {
    extent_loan lent;
    int status = pin_lend(&region->pin, &lent);
    *offer = (grant_offer){.flags = OFFER_LOAN,
                           .offset = lent.offset,
                           .extent = lent.extent,
                           .extent_size = lent.size,
                           .key = lent.key};
    return status;
}

static int offer_other_memory(const carpool_region *region, lending *lending) {
    grant_offer *offer = &lending->offer;
    size_t count = 0;
    int status =
        reach_list_pieces(region->card, region->address, region->size, &lending->pieces, &count);
    offer->flags = count ? OFFER_PIECES : OFFER_IPC;
    if (!count)
        return status < 0 ? status
                          : reach_ipc_export(region->card, region->address, region->size,
                                             (ipc_handle *)offer->ipc, &offer->offset);
    const mapped_piece *first = lending->pieces, *last = first + count - 1;
    offer->extent = count;
    offer->offset = (uint64_t)(region->address - first->address);
    offer->extent_size = (uint64_t)(last->address - first->address) + last->size;
    return 0;
}

void loan_prepare(carpool_region *region) {
    if (!region->card || !*region->name)
        return;
    lending fresh = {0};
    engine_release(region->engine);
    if ((region->pin.device ? offer_pool_memory(region, &fresh.offer)
                            : offer_other_memory(region, &fresh)) < 0) {
        fresh.offer = (grant_offer){0};
        text_copy((char *)fresh.offer.ipc, sizeof fresh.offer.ipc, carpool_error());
    }
    engine_lock(region->engine);
    *lending_of(region) = fresh;
}

void loan_withdraw(carpool_region *region) {
    free(lending_of(region)->pieces);
    *lending_of(region) = (lending){0};
}

void loan_offer(const carpool_region *region, grant_offer *offer) {
    const grant_offer *own = &lending_of(region)->offer;
    offer->flags |= own->flags;
    offer->offset = own->offset;
    offer->extent = own->extent;
    offer->extent_size = own->extent_size;
    offer->key = own->key;
    memcpy(offer->ipc, own->ipc, sizeof offer->ipc);
    text_copy(offer->device, sizeof offer->device, region->card->uuid);
}

static int borrow(const grant_offer *offer, loan *loan) {
    const device_operations *operations = loan->card->operations;
    int status = range_fits(offer->offset, offer->size, offer->extent_size)
                     ? extent_borrow(loan->card, offer->extent, offer->key, &loan->extent)
                     : fail(EPROTO, "it offers memory that cannot be trusted");
    if (status != 0)
        return status;
    loan->size = offer->extent_size;
    status = operations->reserve(loan->card, loan->size, &loan->base);
    if (status == 0)
        status = reach_map(loan->card, &loan->extent, loan->base, loan->size,
                           offer->flags & OFFER_WRITABLE);
    if (status < 0 && loan->base)
        operations->unreserve(loan->card, loan->base, loan->size);
    if (status < 0)
        operations->release(loan->card, &loan->extent);
    return status;
}

/* The cards on which this engine has regions, since copies are direct only from the one that the
 * memory is mapped for. */
static size_t list_cards(const carpool_engine *engine, const device *cards[MAX_DEVICES]) {
    size_t count = 0;
    const carpool_region *each = NULL;
    LIST_FOREACH(each, &engine->regions, link) {
        size_t i = 0;
        while (i < count && cards[i] != each->card)
            i++;
        if (each->card && i == count && count < MAX_DEVICES)
            cards[count++] = each->card;
    }
    return count;
}

static const device *choose_card(const device *home, const device *const *cards, size_t count) {
    const device *chosen = home;
    for (size_t i = 0; i < count; i++) {
        if (cards[i] == home)
            return home;
        chosen = reach_is_possible(cards[i], home, false) ? cards[i] : chosen;
    }
    return chosen;
}

static bool is_own(const carpool_remote *remote, const device *home) {
    return home && !(remote->offer.flags & OFFER_LOAN) && remote->peer->credentials.pid == getpid();
}

/* No driver says whether a hidden card can be reached, so it is tried from one of its kind. */
static int choose_for_hidden(const char *uuid, const device *const *cards, size_t count,
                             const device **chosen) {
    const device_kind *kind = device_kind_of(uuid);
    if (!kind || !reach_has_peers(kind))
        return fail(ENOTSUP, "this process cannot use the region's card");
    for (size_t i = 0; i < count; i++)
        if (cards[i]->kind == kind)
            *chosen = cards[i];
    return !*chosen && device_find(kind->name, chosen) < 0
               ? fail(ENOTSUP, "this process cannot use the region's card, or any like it")
               : 0;
}

static int explain_absent_handle(const grant_offer *offer) {
    char why[sizeof offer->ipc + 1] = "";
    memcpy(why, offer->ipc, sizeof offer->ipc);
    text_make_printable(why);
    return fail(ENOTSUP, "its driver or its daemon does not share that memory%s%s",
                *why ? ": " : "", why);
}

/* Without the lock, and for all but pieces. A vendor's handle cannot be opened where it was made,
 * nor need it be. */
static int take(const carpool_remote *remote, const device *home, loan *loan) {
    const grant_offer *offer = &remote->offer;
    reach_prepare_scatter(loan->card);
    if (is_own(remote, home) || offer->flags & OFFER_PIECES)
        return 0;
    if (offer->flags & OFFER_LOAN)
        return borrow(offer, loan);
    return offer->flags & OFFER_IPC
               ? reach_ipc_open(loan->card, (const ipc_handle *)offer->ipc, &loan->base)
               : explain_absent_handle(offer);
}

/* Without the lock. `home` is left NULL if this process cannot see that card. */
static int find_cards(const carpool_remote *remote, const device *const *cards, size_t count,
                      const device **home, loan *loan) {
    if (device_by_uuid(remote->offer.device, home) == 0 && device_on_host(*home))
        return fail(ENOTSUP, "this process cannot use the region's card");
    if (remote->card || *home) {
        loan->card = remote->card            ? remote->card
                     : is_own(remote, *home) ? *home
                                             : choose_card(*home, cards, count);
        return 0;
    }
    return choose_for_hidden(remote->offer.device, cards, count, &loan->card);
}

int loan_map(carpool_remote *remote) {
    carpool_engine *engine = remote->peer->engine;
    const device *cards[MAX_DEVICES];
    size_t count = list_cards(engine, cards);
    const device *home = NULL;
    loan *fresh = &mapping_of(remote)->loan;
    *fresh = (loan){.extent = NO_EXTENT};
    engine_release(engine);
    int status = find_cards(remote, cards, count, &home, fresh) ?: take(remote, home, fresh);
    bool has_atomics = status == 0 && home && reach_has_atomics(home) &&
                       reach_is_possible(fresh->card, home, true);
    engine_lock(engine);
    if (status == 0 && remote->offer.flags & OFFER_PIECES && !is_own(remote, home))
        status = pieces_map(remote, fresh);
    if (status != 0 && !home && fresh->card)
        error_prepend("its card is hidden from this process, and %s cannot map it",
                      fresh->card->name);
    if (status != 0)
        return status == -EINTR || status == -EPROTO ? status : -ENOTSUP;
    if (!remote->card) {
        remote->card = fresh->card;
        remote->has_card_atomics = has_atomics;
    }
    remote->address = fresh->base ? (char *)fresh->base + remote->offer.offset
                                  : as_pointer(remote->offer.address);
    return 0;
}

void loan_unmap(carpool_remote *remote) {
    loan *loan = &mapping_of(remote)->loan;
    const device *card = loan->card;
    engine_step_out(remote->peer->engine);
    if (loan->piece_sizes) {
        pieces_unmap(loan);
    } else if (loan->size) {
        card->operations->unmap(card, loan->base, loan->size);
        card->operations->unreserve(card, loan->base, loan->size);
        card->operations->release(card, &loan->extent);
    } else if (loan->base) {
        reach_ipc_close(card, loan->base);
    }
    engine_lock(remote->peer->engine);
}
