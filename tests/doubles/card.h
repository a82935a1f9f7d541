/* A simulated pair of cards, under each double of a driver.
 *
 * - Memory is files in $CARPOOL_DOUBLE_FOLDER. It counts against the card until its last handle, fd
 *   and mapping have gone, in whichever process. It starts as rubbish.
 * - A device address is mapped to nothing, so a touch from the host is a segmentation fault.
 * - Work on a stream runs only when something waits for it.
 * - An event has happened at its third query, unless the file "stall" exists. Behind a kernel, each
 *   query first runs a step of that.
 * - The cards can reach each other, also when hidden, unless $CARPOOL_DOUBLE_APART is set.
 * - Each has 512 MiB, or $CARPOOL_DOUBLE_MIB.
 * - With $CARPOOL_DOUBLE_SLOW_BUS set, a copy to the host takes 10 ms a MiB. The file "copies" then
 *   gets "down" as one ends, and "up" as a copy from the host is queued.
 * - A kernel's thread that runs very long is taken for endless, unless $CARPOOL_DOUBLE_PATIENT is
 * set.
 * - While the file "busy" exists, no new context can be made. Each goes to the file "contexts".
 * - A call that the vendors' documents forbid fails, and is written to the file "violations".
 * - The file "fuse" counts calls down, across processes, and the one that finds it at 1 fails. */
#pragma once

#include "base/util.h"

#include <sys/types.h>

#define CARDS 2
#define CARD_PAGE (2 * MIB)
#define CARD_RUBBISH 0xa5 /* memory is stored exclusive-ored with this */

typedef enum verdict {
    CARD_OK,
    CARD_FORBIDDEN,
    CARD_NO_MEMORY,
    CARD_FAULT,
    CARD_NOT_STARTED,
    CARD_NO_CONTEXT,
    CARD_BUSY,
} verdict;

/* The start of a file. */
typedef struct card_label {
    int card;
    uint64_t size, token;
    pid_t creator;
    bool exported, unshareable;
    int allowed_count;
    int32_t allowed[512];
} card_label;

typedef struct card_extent {
    LIST_ENTRY(card_extent) link;
    int fd;
    card_label *label;
    bool imported;
    unsigned references;
} card_extent;

typedef struct card_stream card_stream;

/* `visible` is the variable that hides and reorders cards. */
verdict card_start(const char *kind, const char *visible);
void card_forget_parent(void); /* so that a forked child may go on */
verdict card_count(int *count);
verdict card_identify(int ordinal, char uuid[16]);
uint64_t card_size(void);

/* Every call but those that clean up may be made to fail. */
verdict card_begin(bool may_fail);
verdict card_end(verdict result);
#define CARD_CALL(expression) (card_begin(true) ?: card_end(expression))
#define CARD_CLEAN_UP(expression) (card_begin(false) ?: card_end(expression))
verdict card_violation(const char *rule);
#define REQUIRE(condition, expression) ((condition) ? (expression) : card_violation(#condition))

/* Whole calls. The first waits for a stream, or if that is NULL for the card. */
verdict card_wait(card_stream *stream, int ordinal);
verdict card_measure(int ordinal, size_t *available, size_t *total);

/* The rest are called between card_begin() and card_end(). */
int card_at(int ordinal); /* -1 if there is none */
void card_path(char *path, size_t capacity, const char *name);
const char *card_kind(void);
bool card_note(const char *file, const char *mode, const char *line); /* false if it cannot open */
bool card_has_file(const char *name);

verdict card_make_context(int ordinal);
bool card_has_context(int ordinal);

verdict card_create(int ordinal, uint64_t size, card_extent **extent);
verdict card_export_fd(card_extent *extent, int *fd);
verdict card_import_fd(int fd, card_extent **extent);
verdict card_export_token(card_extent *extent, uint64_t *token);
verdict card_allow(uint64_t token, int32_t importer);
verdict card_import_token(uint64_t token, int32_t importer, card_extent **extent);
bool card_is_mapped(const card_extent *extent);
bool card_has(const card_extent *extent);
verdict card_release(card_extent *extent);

/* A reservation holds any number of mappings. Unmapping and protecting take whole ones. */
verdict card_reserve(uint64_t size, void **address);
verdict card_unreserve(void *address, uint64_t size); /* a size of 0 stands for the whole of one */
verdict card_map(void *address, uint64_t size, const card_extent *extent, unsigned access);
verdict card_protect(void *address, uint64_t size, int ordinal, unsigned access);
verdict card_unmap(void *address, uint64_t size);

typedef struct card_mapping {
    char *address;
    uint64_t size;
    const card_extent *extent; /* it may have been released */
    int card;
} card_mapping;

bool card_find_mapping(const void *address, card_mapping *found);

/* 1 on a card, 0 pinned, and -1 for ordinary memory. */
int card_place_of(const void *address);

verdict card_pin_new(uint64_t size, void **address);
verdict card_pin(void *address, uint64_t size, bool read_only, bool own_address);
verdict card_locate(void *address, void **device_address);
verdict card_unpin(void *address, bool is_new);

verdict card_stream_create(int ordinal, card_stream **stream);
verdict card_stream_destroy(card_stream *stream);

/* A NULL source stands for `value`. */
verdict card_queue(card_stream *stream, void *to, const void *from, int value, uint64_t size);
verdict card_queue_batch(card_stream *stream, void **to, void **from, const size_t *sizes,
                         size_t count);

/* A kernel. `step` runs some of it, and gives whether there is more. */
typedef bool card_task(card_stream *stream, void *context);
void card_queue_task(card_stream *stream, card_task *step, void *context);

typedef struct card_event card_event;

verdict card_event_create(card_event **event);
verdict card_event_record(card_event *event, card_stream *stream); /* NULL: every stream */
verdict card_event_query(card_event *event, bool *happened);
verdict card_event_follow(const card_event *event, card_stream *stream);
verdict card_event_wait(card_event *event); /* a whole call */
verdict card_event_interval(const card_event *start, const card_event *end, float *milliseconds);
verdict card_event_destroy(card_event *event);

/* The ordinary allocator, and its handles for other processes. */
verdict card_allocate(int ordinal, uint64_t size, void **address);
verdict card_free(void *address, bool imported);
verdict card_find_allocation(const void *address, void **base, size_t *size);
bool card_is_ordinary(const void *address);
/* Whether it starts in an allocation's pages, and goes past the size that was asked for. */
bool card_overruns(const void *address, uint64_t size);
verdict card_ipc_export(const void *base, char handle[64]);
verdict card_ipc_open(int ordinal, const char handle[64], void **base);

bool card_reaches(int ordinal, int other);
/* Lets a card reach the other's ordinary allocations, those to come too. */
verdict card_allow_peer(int ordinal, int other);

/* Where the simulation has memory that a kernel may touch, or NULL. */
char *card_reach(card_stream *stream, const void *address, uint64_t size, bool write);
bool card_has_kernels(int ordinal); /* that have not ended */

/* Between the files of the simulation. Ordinary memory resolves to itself, and anything that the
 * card may not use so to NULL. `card` is no ordinal here. */
char *card_resolve(int card, const void *address, uint64_t size, bool write);
bool card_is_in_use(const char *bytes, uint64_t size);
extern _Atomic int card_pinnings, card_waits;
extern _Atomic int card_copies, card_entries;
extern int card_objects; /* handles, reservations and pins that this process has */
