/* What an accelerator's vendor supplies: thin wrappers over its calls, which word their failures.
 * accelerator.c builds the table of operations from them. */
#pragma once

#include "base/error.h"
#include "device/reach.h"

#define IDLE_LIMIT 32
#define PEERS_KNOWN ((uint64_t)1 << 63)

/* Per device, for the life of the process. */
typedef struct driver_session {
    int handle;              /* the driver's own number for the device */
    int kind_count;          /* how many devices its kind has */
    bool rdma;               /* network cards can reach its extents */
    _Atomic(void *) context; /* release and acquire, so that its creation is seen */
    _Atomic(void *) atomic_kernel, copy_kernel; /* likewise */
    /* A region that only the driver's copies can reach was registered as the card's. Relaxed: it is
     * set before that region is handed out. */
    _Atomic bool has_foreign_memory;
    _Atomic(void *) idle_streams[IDLE_LIMIT], idle_pieces[IDLE_LIMIT], idle_bulk[IDLE_LIMIT];
    _Atomic(void *) captures[IDLE_LIMIT]; /* see captures.c */
    _Atomic uint64_t peers;               /* see card_peers(); relaxed */
} driver_session;

/* The thread's state in the driver, to be put back. */
typedef struct driver_visit {
    void *context;
    int device;
    unsigned capture_mode;
} driver_visit;

#define BATCH_LIMIT 256

/* Orders as the drivers' batched copies take them. */
typedef struct copy_batch {
    void **to, **from;
    size_t *sizes, count;
} copy_batch;

typedef struct driver {
    /* These five are called without entering, so that a daemon need not hold a context. */
    int (*measure)(const device *, uint64_t *total);
    int (*create)(const device *, uint64_t size, extent_handle *extent);
    /* It may instead leave an fd in the extent, to be duplicated from then on. */
    int (*export)(const device *, extent_handle *extent, int32_t importer, extent_handle *copy);
    void (*release)(const device *, const extent_handle *extent);
    int (*enter)(const device *, driver_visit *visit);

    void (*leave)(driver_visit *visit);
    int (*identify)(int32_t *importer); /* may be NULL */
    int (*import)(const device *, extent_handle *extent);
    int (*reserve)(const device *, uint64_t size, void **address);
    void (*unreserve)(void *address, uint64_t size);
    int (*map)(uint64_t native, void *address, uint64_t size);
    /* For the device, and for the `others` of its kind: a bit for each ordinal. */
    int (*protect)(const device *, uint32_t others, void *address, uint64_t size, bool writable);
    void (*unmap)(void *address, uint64_t size);
    int (*drain)(void);

    /* Streams that do not wait for the program's own. */
    int (*stream_create)(void **stream);
    void (*stream_destroy)(void *stream);
    int (*stream_wait)(void *stream);
    int (*zero)(void *address, uint64_t size, void *stream);
    int (*copy)(void *to, const void *from, uint64_t size, void *stream);

    int (*pinned_alloc)(uint64_t size, void **address);
    void (*pinned_free)(void *address);
    /* May leave the device address to locate(). See also `exposes_read_only`. */
    int (*expose)(void *address, uint64_t size, bool read_only, void **device_address);
    int (*locate)(void *address, void **device_address);
    void (*conceal)(void *address);

    int (*event_create)(void **event);
    int (*event_record)(void *event, void *stream);
    int (*event_query)(void *event); /* 1 once it has happened */
    void (*event_destroy)(void *event);

    /* The rest may be NULL. See reach.h. */
    bool (*reaches)(const device *from, const device *to, bool with_atomics);
    bool (*has_context)(const device *); /* in this process; required with `reaches` */
    bool (*is_capturing)(void *stream);
    /* Queues them in any order. 1 if the driver cannot do these in one call. */
    int (*copy_batch)(const device *, const copy_batch *batch, void *stream);
    /* A handle of memory that the program has mapped itself. False, with no message, for other. */
    bool (*retain)(void *address, mapped_piece *piece, extent_handle *extent);
    int (*ipc_export)(void *address, ipc_handle *handle, void **base, uint64_t *size);
    int (*ipc_open)(const ipc_handle *handle, void **base);
    void (*ipc_close)(void *base);
    /* Queues it, to leave the old value in pinned memory. */
    int (*atomic)(const device *, const word_change *change, uint64_t *old, void *stream);
    /* The first sets `copy_kernel`. The second queues it, for orders that lie in pinned memory. */
    int (*load_scatter)(const device *);
    int (*scatter)(const device *, const copy_order *orders, size_t count, void *stream);
    bool (*kernels_reach)(const void *address);
    bool exposes_read_only;
} driver;

extern const device_operations accelerator_operations;

/* Evaluates a call with the device current, into `status`. */
#define VISIT(device, status, call)                                                                \
    do {                                                                                           \
        const struct driver *driver = (device)->kind->driver;                                      \
        driver_visit visit;                                                                        \
        (status) = driver->enter(device, &visit);                                                  \
        if ((status) == 0) {                                                                       \
            (status) = (call);                                                                     \
            driver->leave(&visit);                                                                 \
        }                                                                                          \
    } while (0)

/* The same, for a call that cleans up: it has no result, and keeps the thread's message. */
#define TIDY(device, call)                                                                         \
    do {                                                                                           \
        saved_error error;                                                                         \
        int ignored = 0;                                                                           \
        error_save(&error);                                                                        \
        VISIT(device, ignored, ((call), 0));                                                       \
        error_restore(&error);                                                                     \
    } while (0)

/* For the failure of a driver's call, once the thread's error has been set. Gives the status. */
int driver_failed(int status);

/* Puts something in an empty slot, or else gives it back. Taking gives NULL if all are empty. */
void *idle_put(_Atomic(void *) slots[IDLE_LIMIT], void *thing);
void *idle_take(_Atomic(void *) slots[IDLE_LIMIT]);

/* The other cards that this process sees, and that reach this one's memory: a bit for each ordinal.
 * The devices of a kind lie in one array, in that order. */
uint32_t card_peers(const device *card);

static inline const device *card_sibling(const device *card, uint32_t ordinals) {
    return card - card->ordinal + __builtin_ctz(ordinals); /* the lowest */
}

/* With the card entered. */
int card_import_and_map(const device *card, uint32_t others, extent_handle *extent, void *address,
                        uint64_t size, bool writable);

/* Streams are kept between calls. Returning one waits for it, and gives the first failure. */
int stream_borrow(const device *device, void **stream);
int stream_return(const device *device, void *stream, int status);
/* Fills mapped device memory through pinned pieces, so that filling and copying overlap. */
int staging_upload(const device *device, void *address, uint64_t size, const filler *filler);

/* Opens the first of these libraries that is already loaded, or else the first that loads, and
 * finds every symbol. Both lists end with NULL; `table` has a function pointer for each symbol. */
int driver_open(const char *const *libraries, const char *const *symbols, void *table);
/* The same for symbols that only later releases have. Those that it lacks are NULL. */
void driver_find_optional(const char *const *libraries, const char *const *symbols, void *table);

/* For lists of entry points, each X(result, name, parameters). */
#define DRIVER_MEMBER(result, name, parameters) result(*name) parameters; // NOLINT: a declarator
#define DRIVER_SYMBOL(result, name, parameters) #name,

/* Initialises a driver from a vendor's file, which names each function as its member. */
#define DRIVER_FUNCTIONS                                                                           \
    .create = create, .export = export, .release = release, .enter = enter, .leave = leave,        \
    .measure = measure, .import = import, .reserve = reserve, .unreserve = unreserve, .map = map,  \
    .protect = protect, .unmap = unmap, .drain = drain, .stream_create = stream_create,            \
    .stream_destroy = stream_destroy, .stream_wait = stream_wait, .zero = zero, .copy = copy,      \
    .pinned_alloc = pinned_alloc, .pinned_free = pinned_free, .expose = expose, .locate = locate,  \
    .conceal = conceal, .event_create = event_create, .event_record = event_record,                \
    .event_query = event_query, .event_destroy = event_destroy, .copy_batch = copy_together

#define DRIVER_PEER_FUNCTIONS                                                                      \
    .reaches = reaches, .has_context = has_context, .is_capturing = is_capturing,                  \
    .ipc_export = ipc_export, .ipc_open = ipc_open, .ipc_close = ipc_close
