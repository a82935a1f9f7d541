/* Between the files of the mapped transport. */
#pragma once

#include "transfer/request/request.h"

extern transport mapped_transport;

/* A peer's memory on a card. */
typedef struct loan {
    const device *card;
    extent_handle extent;  /* of pool memory */
    void *base;            /* NULL if the memory is this process's own */
    uint64_t size;         /* 0 for a vendor's handle */
    uint64_t *piece_sizes; /* of those that are mapped, if it lies in pieces */
    size_t piece_count;
} loan;

/* A region's state. */
typedef struct lending {
    grant_offer offer; /* of which the fields for a card are set */
    mapped_piece *pieces;
} lending;

/* A remote's state. */
typedef struct mapping {
    bool is_backed;     /* so populating it makes page tables, and no pages */
    uint64_t populated; /* as the engine's budget counts it */
    loan loan;
    bool awaits_piece;
    frame_header piece; /* the answer, whose fd or reason is then in the remote */
} mapping;

static inline mapping *mapping_of(const carpool_remote *remote) {
    return STATE_OF(OF_REMOTE, remote, mapped_transport.service);
}

static inline lending *lending_of(const carpool_region *region) {
    return STATE_OF(OF_REGION, region, mapped_transport.service);
}

/* The owner's side. */
void loan_prepare(carpool_region *region);
void loan_withdraw(carpool_region *region);
void loan_offer(const carpool_region *region, grant_offer *offer);

/* These release the lock. */
int loan_map(carpool_remote *remote);
void loan_unmap(carpool_remote *remote);

/* pieces.c. The first releases the lock, and leaves what it has mapped to the second, which does
 * not need it. */
int pieces_map(carpool_remote *remote, loan *loan);
void pieces_unmap(loan *loan);
frame_handler on_ask_piece, on_piece;
