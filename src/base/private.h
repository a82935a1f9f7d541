/* What libcarpool exports to Carpool's own command and extension, beyond carpool.h. These symbols
 * are under a private version node and may change in any release. */
#pragma once

#include <carpool.h>

#define ERROR_CAPACITY 1024

/* One per thread for the whole process, however many copies of this floor are linked. */
typedef struct thread_state {
    char error[ERROR_CAPACITY];
    /* If set, blocked calls poll it, and give up with -EINTR once it returns true. */
    bool (*interrupted)(void *context);
    void *interrupt_context;
    int interrupts_deferred;
} thread_state;

thread_state *carpool_private_thread(void);

/* A copy-on-write view of a read-only attachment, for consumers that cannot promise not to write.
 * It lives as long as the handle. */
int carpool_private_scratch_view(carpool_segment *segment, void **address);

/* Writes new memory piece by piece as it is backed, while each piece is still in the cache. `fill`
 * runs on several threads; `report` may be NULL, and runs on the caller's between pieces. */
typedef struct filler {
    int (*fill)(void *context, char *memory, uint64_t start, uint64_t end);
    void (*report)(void *context);
    void *context;
} filler;

int carpool_private_reserve_and_fill(carpool_segment *draft, uint64_t size, const filler *filler);

/* Lets others have a draft's name now, though the handle and its memory live on. Does nothing to an
 * attachment. If this fails, closing the handle still frees the name. */
int carpool_private_abandon_draft(carpool_segment *segment);

/* Asks the daemon to exit, and waits until it has. -ECONNREFUSED if none runs. */
int carpool_private_stop_daemon(bool force);
