/* What the rest of the library needs of communication from kernels. Until a kernel or a card is
 * first used, these do nothing. */
#pragma once

#include "shmem/context.h"

/* Completes what kernels have asked of the proxy so far. */
void kernels_quiet(void);

void kernels_note_team(int slot, const carpool_team *shape);

/* Ends the waits in kernels. Any thread may call it, at any time. */
void kernels_fail(void);

/* Before leaving the job: serves the last requests, and if `waits` first waits for the kernels. */
void kernels_stop(bool waits);

/* After leaving it. */
void kernels_close(void);

/* The heap on a card, if there is one. */
extern zone card_zone;

static inline bool card_has(const void *address, size_t size) {
    return is_within(address, size, card_zone.address, card_zone.size);
}

/* NULL if that PE's is not mapped. */
char *card_locate(const void *address, int pe);
const char *card_name(void);

/* These take a PE of the world. In a movement, either side may be on the card. */
void card_move(const char *call, shmem_ctx_t ctx, const movement *what, int pe, bool wait);
void card_change(const char *call, shmem_ctx_t ctx, const word_change *change, void *fetch, int pe,
                 bool wait);
uint64_t card_read(const char *call, const void *word, size_t width);
