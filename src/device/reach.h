/* What transfers need of a card, beyond its table of operations. All but events and queues have
 * finished when they return, and none waits for the program's own work. */
#pragma once

#include "base/util.h"
#include "base/word.h"
#include "device/device.h"

#define STAGING_SIZE MIB
#define BULK_STAGING_SIZE (4 * MIB)

typedef struct copy_order {
    void *to;
    const void *from;
    uint64_t size;
} copy_order;

/* In order. Each side is on the host, or mapped for this card. */
int reach_copy(const device *card, const copy_order *orders, size_t count);

/* Copies that run while their caller goes on, in order. All zeros is an empty queue. A side on the
 * host is pinned, and both sides stay until reach_finish(), which gives the first failure: that in
 * `status`, with its message, or else its own. */
typedef struct copy_queue {
    const device *card;
    void *stream;
} copy_queue;

int reach_enqueue(copy_queue *queue, const device *card, copy_order order); /* NULL: zeros */
/* Gives an event that follows what is in the queue, which must not be empty. */
int reach_mark(const copy_queue *queue, void **event);
int reach_finish(copy_queue *queue, int status);

/* Like reach_copy(), in any order, and by a kernel if the card has one: so a side on the host must
 * be a piece of staging, and the caller must not be what the program's kernels wait for. Until the
 * card has been prepared, which may wait for those kernels, the driver copies them. */
int reach_scatter(const device *card, const copy_order *orders, size_t count, bool crosses_bus);
void reach_prepare_scatter(const device *card);

/* Pinned host memory of STAGING_SIZE. Some is kept for reuse. Giving NULL does nothing. */
int reach_staging_take(const device *card, char **piece);
void reach_staging_give(const device *card, char *piece);
/* The same, of BULK_STAGING_SIZE. */
int reach_bulk_take(const device *card, char **piece);
void reach_bulk_give(const device *card, char *piece);

/* Fails unless both ends of a range are memory that the card can read. */
int reach_check_range(const device *card, const char *address, uint64_t size);

/* Whether memory on one card can be mapped for another: on some of a kind, and on these. */
bool reach_has_peers(const device_kind *kind);
bool reach_is_possible(const device *from, const device *to, bool with_atomics);

/* Maps an extent, which may be on a card that this process cannot see, for this card alone. */
int reach_map(const device *card, extent_handle *extent, void *address, uint64_t size,
              bool writable);

/* An event that follows the work now on one of the program's streams. A query gives 1 once that has
 * ended, 0 before, or a failure. */
int reach_event_record(const device *card, void *stream, void **event);
int reach_event_query(const device *card, void *event);
void reach_event_destroy(const device *card, void *event);

/* How another process maps memory from the vendor's ordinary allocator. */
typedef struct ipc_handle {
    char bytes[64];
} ipc_handle;

int reach_ipc_export(const device *card, char *address, uint64_t size, ipc_handle *handle,
                     uint64_t *offset);
int reach_ipc_open(const device *card, const ipc_handle *handle, void **base);
void reach_ipc_close(const device *card, void *base);

/* Memory that a program has mapped itself, as PyTorch's expandable segments, lies in pieces. */
typedef struct mapped_piece {
    char *address;
    uint64_t size;
} mapped_piece;

/* The pieces that the range touches, for the caller to free. There are none if it is other memory.
 * No handle is kept, or the program could not give the memory back. */
int reach_list_pieces(const device *card, char *address, uint64_t size, mapped_piece **pieces,
                      size_t *count);
int reach_export_piece(const device *card, mapped_piece piece, extent_handle *copy);

bool reach_has_atomics(const device *card);
int reach_atomic(const device *card, const word_change *change, uint64_t *old);

/* Runs a function with the card current, for a library that calls the driver itself. A NULL card
 * stands for the host. */
int reach_visit(const device *card, int (*run)(void *context), void *context);
