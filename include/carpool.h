/* Carpool: accelerator and host memory that processes share, take turns with, and move between
 * them.
 *
 * Conventions
 * - A function that returns int gives 0 or a negative errno. carpool_error() then has the cause in
 *   words. Outputs change only on success.
 * - Timeouts are in seconds: 0 polls, CARPOOL_FOREVER waits without limit.
 * - Option structs begin with their own size, and their zero values are the defaults. NULL stands
 *   for all defaults:  carpool_segment_options options = {.struct_size = sizeof options};
 * - Any thread may call any function, except that a draft is changed by one thread at a time, and
 *   a *_close() call must be the last use of its handle. Handles may be closed in any order, and
 *   closing NULL does nothing.
 * - A forked child keeps published host segments, and its groups start empty.
 * Its copies of other handles can only be closed. */
#ifndef CARPOOL_H
#define CARPOOL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CARPOOL_FOREVER (-1.0)

const char *carpool_version(void);

/* The calling thread's last failure. Valid until its next call into the library. */
const char *carpool_error(void);

typedef enum carpool_log_level {
    CARPOOL_LOG_ERROR = 1,   /* a driver's call has failed */
    CARPOOL_LOG_WARNING = 2, /* something takes a slower or coarser way, or the daemon has gone */
    CARPOOL_LOG_INFO = 3,    /* sleeps, wakes, waits, connections and choices */
    CARPOOL_LOG_DEBUG = 4,   /* every failure, also those that Carpool then deals with */
} carpool_log_level;

/* It runs on any thread, and may have Carpool's locks held: it must not block or call Carpool. The
 * message is one line of UTF-8, without a newline. */
typedef void carpool_log_handler(carpool_log_level level, const char *part, const char *message,
                                 void *context);

/* Replaces CARPOOL_LOG, whose form the filter has: "LEVEL[:PART,...]", such as "info:memory", or
 * "off". With no handler, lines go to the standard error. An earlier handler may still be called by
 * a thread that had begun to log. */
int carpool_log_set(const char *filter, carpool_log_handler *handler, void *context);

typedef enum carpool_access {
    CARPOOL_READ = 0,
    CARPOOL_READ_WRITE = 1,
    CARPOOL_COPY_ON_WRITE = 2, /* segments only: writes stay private to the handle */
} carpool_access;

/* ---- Groups: memory that sleeps and wakes together --------------------------------------------
 */

/* Wherever a group is taken, NULL stands for the process's default group. */
typedef struct carpool_group carpool_group;
typedef struct carpool_turn carpool_turn;

typedef struct carpool_group_options {
    size_t struct_size;
    int32_t priority; /* among jobs of equal priority, the larger goes first and sleeps last */
} carpool_group_options;

/* The name is for messages. Closing the handle leaves the group's memory and turns as they are. */
int carpool_group_create(const char *name, const carpool_group_options *options,
                         carpool_group **group);
void carpool_group_close(carpool_group *group);

/* Lists of tags end with NULL. */
typedef struct carpool_sleep_options {
    size_t struct_size;
    const char *const *tags;    /* what sleeps; default: everything */
    const char *const *discard; /* buffers that are not saved this time, whatever their policy */
} carpool_sleep_options;

/* Gives back the physical memory and keeps the addresses, which must not be touched until the wake.
 * Waits for this process's work on the devices first. A failure changes nothing: -EBUSY in a turn,
 * or if memory is registered without `suspend`; -ENOMEM or -ENOSPC if there is nowhere to save it.
 * In these calls the timeout limits the wait for others, not the copying. */
int carpool_group_sleep(carpool_group *group, double timeout, const carpool_sleep_options *options);

/* Filled in by the library, which may add fields at the end. */
typedef struct carpool_buffer_info {
    void *address;
    uint64_t size;
    const char *device;
    const char *tag; /* may be NULL */
} carpool_buffer_info;

/* Hears, once, of each buffer that was discarded and now reads as zeros. It runs before the call
 * returns, on the same thread, and must not use the group. */
typedef void carpool_loss_handler(const carpool_buffer_info *buffer, void *context);

typedef struct carpool_wake_options {
    size_t struct_size;
    const char *const *tags; /* what wakes; default: everything */
    carpool_loss_handler *on_lost;
    void *context;
} carpool_wake_options;

/* All or nothing. -ENOMEM if there is no room: outside a turn, it puts nobody to sleep. */
int carpool_group_wake(carpool_group *group, double timeout, const carpool_wake_options *options);

typedef struct carpool_turn_options {
    size_t struct_size;
    carpool_loss_handler *on_lost;
    void *context;
    /* For carpool_turn_wanted(), in seconds. Default: 3 times what the group's sleep and wake
     * take, and at least 0.1 s; and 4 times that for a rival whose own last turn ended while it was
     * wanted. With CARPOOL_FOREVER, an equal rival's time never comes. */
    double time_slice;
} carpool_turn_options;

/* Makes the group resident until the turn is closed, by any thread. Idle groups are put to sleep to
 * make room, and from now on so may this one be. A group may have many turns open. One that is
 * begun by a thread that began another, still open, does not queue. -ENOMEM if waiting cannot help;
 * -ETIMEDOUT names who is in the way. */
int carpool_turn_begin(carpool_group *group, double timeout, const carpool_turn_options *options,
                       carpool_turn **turn);
void carpool_turn_close(carpool_turn *turn);

/* Whether ending the group's turns would let in a rival whose time has come: at once for a higher
 * priority or 'carpool sleep', and for an equal priority once the group has been in its turn for
 * the time slice. It makes no system call. Always false with a daemon that is too old to say. */
bool carpool_turn_wanted(const carpool_turn *turn);

/* ---- Buffers: private, zeroed pool memory ---------------------------------------------------- */

typedef struct carpool_buffer carpool_buffer;

typedef enum carpool_on_sleep {
    CARPOOL_SAVE = 0,
    CARPOOL_DISCARD = 1,
    CARPOOL_CONSTANT = 2, /* saved at the first sleep only, unless it is ever discarded */
} carpool_on_sleep;

typedef struct carpool_buffer_options {
    size_t struct_size;
    const char *device; /* "host" (the default), "cuda:0", "hip:0", "ascend:0" or "opencl:0" */
    double timeout;     /* for room; default: that of the group's turn, or else 10 s */
    carpool_group *group;
    const char *tag;
    carpool_on_sleep on_sleep;
} carpool_buffer_options;

/* -ENOMEM if the pool or a quota refuses. The memory is backed on return, so touching it cannot
 * fail. Inside a turn, idle groups are put to sleep to make room. */
int carpool_buffer_alloc(uint64_t size, const carpool_buffer_options *options,
                         carpool_buffer **buffer);
void *carpool_buffer_address(const carpool_buffer *buffer);
uint64_t carpool_buffer_size(const carpool_buffer *buffer);
const char *carpool_buffer_device(const carpool_buffer *buffer);
bool carpool_buffer_asleep(const carpool_buffer *buffer);

/* Waits for this process's work on the device, as the vendors' own calls to free do. */
void carpool_buffer_close(carpool_buffer *buffer);

/* ---- Elastic buffers: addresses whose pages come and go -------------------------------------- */

typedef struct carpool_elastic_options {
    size_t struct_size;
    const char *device;
    double timeout; /* for the minimum; these five are as for any buffer */
    carpool_group *group;
    const char *tag;
    carpool_on_sleep on_sleep;
    uint64_t minimum;   /* charged whenever it is awake, so no commit up to that is refused */
    uint64_t page_size; /* default: 2 MiB, or an accelerator's smallest if that is larger */
} carpool_elastic_options;

/* Gives a buffer with no page committed. Such a page reads as zeros, and writing to it is a fault.
 * The calls below give -EINVAL, or 0 for a size, if their buffer is not elastic. */
int carpool_elastic_create(uint64_t size, const carpool_elastic_options *options,
                           carpool_buffer **buffer);

typedef struct carpool_range {
    uint64_t offset, size;
} carpool_range;

/* The most that others are made to do, if the pool or a quota is short. */
typedef enum carpool_room {
    CARPOOL_ROOM_SLEEP = 0,  /* elastic buffers shrink; then, inside a turn, idle groups sleep */
    CARPOOL_ROOM_SHRINK = 1, /* elastic buffers shrink */
    CARPOOL_ROOM_FREE = 2,   /* nothing */
} carpool_room;

/* As the timeout below: if the call would have to wait, it gives -ETIMEDOUT, but its request stands
 * for a second more. So a caller that keeps trying gets its room as one that waits would. */
#define CARPOOL_NO_WAIT 1e-9

typedef struct carpool_commit_options {
    size_t struct_size;
    double timeout; /* for room; default: that of the group's turn, or else 10 s */
    carpool_room room;
} carpool_commit_options;

/* Commits every page that the ranges touch, or none. New pages read as zeros, and the others keep
 * their contents. -ENOMEM if the pool or a quota refuses; -EBUSY if the buffer is asleep. On an
 * accelerator it waits for this process's work, and no more may be begun on those pages meanwhile.
 */
int carpool_elastic_commit(carpool_buffer *buffer, const carpool_range *ranges, size_t count,
                           const carpool_commit_options *options);

/* The ranges are whole pages. It may be called outside a turn, and during a sleep. It waits for
 * this process's work on the device, and no transfer touches the pages until they are committed
 * again. A peer's request that reaches one only then succeeds, so fence the region first, as for
 * any memory that is reused. -ETIMEDOUT, with nothing decommitted, while a peer is stopped
 * mid-copy. */
int carpool_elastic_decommit(carpool_buffer *buffer, const carpool_range *ranges, size_t count,
                             double timeout);

/* A larger minimum gets its room as an allocation does. It is rounded up to whole pages. */
int carpool_elastic_set_minimum(carpool_buffer *buffer, uint64_t minimum,
                                const carpool_commit_options *options);

/* In bytes. These make no system call. The last is what the daemon asks to have decommitted. */
uint64_t carpool_elastic_page_size(const carpool_buffer *buffer);
uint64_t carpool_elastic_committed(const carpool_buffer *buffer);
uint64_t carpool_elastic_minimum(const carpool_buffer *buffer);
uint64_t carpool_elastic_wanted(const carpool_buffer *buffer);

/* Returns once some of it is wanted, or else gives -ETIMEDOUT. Do not close it meanwhile. */
int carpool_elastic_wait(const carpool_buffer *buffer, double timeout);

/* ---- Segments: named pool memory ------------------------------------------------------------- */

typedef struct carpool_segment carpool_segment;

typedef struct carpool_segment_options {
    size_t struct_size;
    const char *device;    /* default: "host" for a new segment, any for an existing one */
    const char *key;       /* what it is made from; attaching to one with another gives -EEXIST */
    double timeout;        /* how long to wait for the name to be published */
    uint64_t newer_than;   /* attach only to a later version than this */
    carpool_access access; /* of an attachment; a draft is always writable */
    uint32_t mode;         /* of a new segment, as for a file; default 0600 */
    bool replace;          /* publishing the draft supersedes a segment of the same name */
    carpool_group *group;  /* a read-only attachment on a card sleeps with it; others stay awake */
    const char *tag;
    /* On the host too, it sleeps with its group, and a forked child does not keep it. -EINVAL if
     * the segment is writable, or other users may read it. */
    bool sleeps;
} carpool_segment_options;

/* Filled in by the library, which may add fields at the end. */
typedef struct carpool_segment_info {
    const char *name;
    const char *name_space;
    const char *device;
    uint64_t size;
    uint64_t version; /* from 1; 0 for a draft */
    uint32_t owner;   /* a uid */
    uint32_t mode;
    uint32_t attached; /* open handles, when this was filled in */
    bool writable;     /* false: sealed by the kernel */
} carpool_segment_info;

/* Attaches to the newest version. -ENOENT if there is none within the timeout. */
int carpool_segment_open(const char *name, const carpool_segment_options *options,
                         carpool_segment **segment);

/* Makes a zeroed draft, which nobody else sees and which ends with this process. Without `replace`,
 * -EEXIST if the name has a segment or a draft. */
int carpool_segment_create(const char *name, uint64_t size, const carpool_segment_options *options,
                           carpool_segment **draft);

/* First caller loads. Gives one caller a draft without memory (version 0), to reserve, fill and
 * publish. The others wait and get an attachment, or the draft if that caller gives up or dies.
 * With `replace`, always gives a draft. */
int carpool_segment_claim(const char *name, const carpool_segment_options *options,
                          carpool_segment **segment);
int carpool_segment_reserve(carpool_segment *draft, uint64_t size);

/* Makes the draft the name's newest version, and the handle an attachment at the same address.
 * Unless `writable`, every later write is a fault, in this process too. */
int carpool_segment_publish(carpool_segment *draft, bool writable);

/* Moves an attachment to the newest version, at the same addresses. Private changes are dropped,
 * and earlier results of carpool_segment_metadata() and _key() end. No other thread may use the
 * handle meanwhile. -ENOENT if nothing newer comes in time; -EINVAL if its layout differs; -EBUSY
 * if the memory is asleep or registered. */
int carpool_segment_refresh(carpool_segment *segment, double timeout);

bool carpool_segment_asleep(const carpool_segment *segment);

/* NULL while a draft has no memory. */
void *carpool_segment_address(const carpool_segment *segment);

/* Lives as long as the handle. */
const carpool_segment_info *carpool_segment_describe(const carpool_segment *segment);

/* Detaches, or discards a draft. */
void carpool_segment_close(carpool_segment *segment);

/* The name goes now; the memory, when its last user lets go. `device` may be NULL. */
int carpool_segment_remove(const char *name, const char *device);

/* ---- A segment's table: tensors, metadata and key -------------------------------------------- */

#define CARPOOL_MAX_DIMENSIONS 64

/* Tensors may overlap: that is how tied weights are stored once. */
typedef struct carpool_tensor {
    size_t struct_size;
    const char *name;
    const char *dtype; /* as safetensors spells it ("F32", "BF16", ...), or "C128" */
    uint64_t offset;   /* of the first element, in bytes from the segment's start */
    uint64_t size;     /* bytes from the first element to the end of the last; set by the library */
    uint32_t dimensions;
    const int64_t *shape;
    const int64_t *strides; /* in elements, none negative; NULL adds a row-major tensor */
} carpool_tensor;

/* These copy their arguments. */
int carpool_segment_add_tensor(carpool_segment *draft, const carpool_tensor *tensor);
int carpool_segment_add_metadata(carpool_segment *draft, const char *name, const char *value);
int carpool_segment_set_key(carpool_segment *draft, const char *key);

/* These give NULL past the end, or if there is no such thing. Results live as long as the handle.
 */
const carpool_tensor *carpool_segment_tensor(const carpool_segment *segment, size_t index);
const carpool_tensor *carpool_segment_find_tensor(const carpool_segment *segment, const char *name);
const char *carpool_segment_metadata(const carpool_segment *segment, size_t index,
                                     const char **name);
const char *carpool_segment_key(const carpool_segment *segment);

/* ---- Memory and devices ---------------------------------------------------------------------- */

/* Copies between the host and a device, or within either, after this process's work on that device
 * has ended. It need not be pool memory; if it is, and is asleep, -EBUSY; and -EFAULT for a copy
 * into a page that is not committed. */
int carpool_memory_copy(const char *device, void *to, const void *from, uint64_t size);

/* Where kernels on `device` find a byte of a host buffer or segment. For a card, the memory is then
 * pinned, and cannot sleep or be refreshed, until it is closed. */
int carpool_memory_device_address(const void *address, const char *device, void **device_address);

struct _cl_command_queue;
struct _cl_mem;

/* Makes a cl_mem over host or OpenCL pool memory, with no copy, in the queue's context. It keeps
 * the memory alive until the caller releases it. The queue is finished before the memory sleeps. */
int carpool_memory_cl_mem(void *address, uint64_t size, struct _cl_command_queue *queue,
                          struct _cl_mem **object);

/* ---- Jobs ------------------------------------------------------------------------------------ */

/* `job` is a name, or the pid of one of its processes in decimal; NULL is the caller's own. These
 * take effect at once. Device time is scheduled among the programs under 'carpool run'. */

/* The larger goes first; the default is 0. It also orders turns. */
int carpool_job_set_priority(const char *job, int32_t priority);

/* A weight of up to 1,000,000 among jobs of equal priority, or 0 for none. Once one of them has a
 * weight, the others count as 1. */
int carpool_job_set_share(const char *job, uint32_t share);

/* Caps the job's part of each device's time, from 0.1 to 100 percent. */
int carpool_job_set_max_share(const char *job, double percent);

/* ---- The daemon's ledger --------------------------------------------------------------------- */

typedef struct carpool_device_info {
    const char *name;
    uint64_t capacity; /* of the pool */
    uint64_t used;
    uint64_t spare;    /* kept by tenants for reuse; it counts as free */
    uint64_t reserved; /* free, and held by the daemon against outsiders */
    const char *model;
    const char *problem; /* NULL, or why it cannot be used. The name may then be a kind: "cuda". */
} carpool_device_info;

typedef struct carpool_tenant_info {
    const char *job;
    int32_t pid;
    uint32_t uid;
    int32_t priority;
    uint64_t resident; /* bytes of buffers, drafts, attachments and intercepted allocations */
    uint64_t shared;   /* the part of that which is attachments */
    uint64_t asleep;
    uint64_t preemptions;
    uint64_t saved;     /* host memory that holds copies of its buffers on cards */
    uint32_t share;     /* the job's; 0 if it has none */
    double max_share;   /* the job's, in percent */
    const char *state;  /* "idle", "running", "held", "silent" or "asleep" */
    double device_time; /* seconds; only seen under 'carpool run' */
    const char *level;  /* "gate", "slice" or "guard": the coarsest that it has needed; or NULL */
    const char *reason; /* NULL, or why that is coarser than asked */
} carpool_tenant_info;

/* Each visits one snapshot. An entry lives until its visitor returns; a result other than 0 ends
 * the walk and is returned. Segments come sorted, and only those that the caller may read. */
int carpool_device_list(int (*visit)(const carpool_device_info *, void *), void *context);
int carpool_tenant_list(int (*visit)(const carpool_tenant_info *, void *), void *context);
int carpool_segment_list(bool all_namespaces, int (*visit)(const carpool_segment_info *, void *),
                         void *context);

/* ---- Transfers: engines and peers ------------------------------------------------------------ */

typedef struct carpool_engine carpool_engine;
typedef struct carpool_peer carpool_peer;
typedef struct carpool_region carpool_region; /* this engine's memory */
typedef struct carpool_remote carpool_remote; /* a peer's region */
typedef struct carpool_request carpool_request;

typedef struct carpool_engine_options {
    size_t struct_size;
    const char *listen;    /* "HOST:PORT", where port 0 picks one; default: this machine only */
    const char *advertise; /* "HOST" or "HOST:PORT" to put in the engine's address */
    uint32_t threads;      /* that copy; default: the processors available, at most 8 */
    double peer_timeout;   /* how long a peer over the network may be silent; default 10 s */
    bool encrypt; /* all that crosses a network, with TLS 1.3; CARPOOL_ENCRYPT=1 also sets it */
} carpool_engine_options;

int carpool_engine_create(const carpool_engine_options *options, carpool_engine **engine);

/* What peers pass to carpool_peer_connect(). Lives as long as the handle. */
const char *carpool_engine_address(const carpool_engine *engine);

/* An fd to poll, which the engine owns. It becomes readable when a notification comes or a request
 * ends, and stays so until carpool_notification_receive() finds nothing. So take the notifications
 * first, and then look at your requests. */
int carpool_engine_fd(carpool_engine *engine, int *fd);

/* Cancels requests, disconnects peers, deregisters regions and wakes blocked threads. Times out
 * as carpool_region_deregister() does, and may be repeated. */
int carpool_engine_shutdown(carpool_engine *engine, double timeout);

/* Shuts down, allowing 5 s, and frees the handle whatever the result. */
int carpool_engine_close(carpool_engine *engine);

typedef struct carpool_peer_options {
    size_t struct_size;
    const char *transport; /* "mapped", "copy", "ucx" or "tcp" to force one; default: the fastest */
    double timeout;        /* default 10 s */
} carpool_peer_options;

/* Both sides prove that they have the shared secret: -EACCES if they differ. */
int carpool_peer_connect(carpool_engine *engine, const char *address,
                         const carpool_peer_options *options, carpool_peer **peer);

/* The same, without waiting. Once the request has succeeded, carpool_request_peer() has the peer.
 */
int carpool_peer_connect_async(carpool_engine *engine, const char *address,
                               const carpool_peer_options *options, carpool_request **request);

/* The other engine's own address, and a number that is new each time an engine is created. */
const char *carpool_peer_address(const carpool_peer *peer);
uint64_t carpool_peer_incarnation(const carpool_peer *peer);

/* False for a peer on this machine that is reached without TCP, even if the engine encrypts. */
bool carpool_peer_is_encrypted(const carpool_peer *peer);

/* Ends the connection now. Its requests fail, on both sides. */
void carpool_peer_disconnect(carpool_peer *peer);

/* A connection ends once neither side has a handle, remote, request or notification from it. */
void carpool_peer_close(carpool_peer *peer);

/* ---- Transfers: regions ---------------------------------------------------------------------- */

#define CARPOOL_MAX_METADATA 1024

typedef struct carpool_region_options {
    size_t struct_size;
    const char *name;      /* peers can reach only a named region */
    carpool_access access; /* what peers may do; default CARPOOL_READ */
    bool read_only;        /* the memory cannot be written, so refuse to read into it */
    /* Lets its group sleep. Running requests are given up to 5 s, and are then fenced. Later ones
     * wait for the wake, which is also a fence if the contents were discarded. */
    bool suspend;
    const char *device;   /* the card, for memory from a vendor's own allocator */
    const void *metadata; /* copied, and shown to the peers that open it */
    size_t metadata_size;
} carpool_region_options;

/* Pool memory is recognised by its address and kept alive. Other memory must stay valid until the
 * region is deregistered. */
int carpool_region_register(carpool_engine *engine, void *address, uint64_t size,
                            const carpool_region_options *options, carpool_region **region);

/* On success, nothing that `peer` (NULL: anyone) posted earlier touches the region any more: its
 * unfinished requests fail with -ECANCELED. -ETIMEDOUT while a peer is stopped mid-copy. */
int carpool_region_fence(carpool_region *region, const carpool_peer *peer, double timeout);

/* A last fence, which also ends this engine's own requests on the region. After -ETIMEDOUT the
 * memory must stay valid; the call may be repeated. */
int carpool_region_deregister(carpool_region *region, double timeout);

/* Deregisters, allowing 5 s, and frees the handle whatever the result. */
int carpool_region_close(carpool_region *region);

/* Waits for the peer to register `name`: -ENOENT if it has not within the timeout. */
int carpool_remote_open(carpool_peer *peer, const char *name, double timeout,
                        carpool_remote **remote);
uint64_t carpool_remote_size(const carpool_remote *remote);
carpool_access carpool_remote_access(const carpool_remote *remote);
const char *carpool_remote_transport(const carpool_remote *remote);
/* Why it did not get a faster transport, in a line for each; NULL if it has the fastest. */
const char *carpool_remote_transport_reason(const carpool_remote *remote);
/* Lives as long as the handle. */
const void *carpool_remote_metadata(const carpool_remote *remote, size_t *size);
void carpool_remote_close(carpool_remote *remote);

/* ---- Transfers: requests --------------------------------------------------------------------- */

#define CARPOOL_MAX_NOTIFICATION 65536

typedef struct carpool_span {
    uint64_t local_offset;
    uint64_t remote_offset;
    uint64_t length;
} carpool_span;

/* Block i starts at offset + i * stride. Its bytes lie together, or else in runs of `run_size`,
 * `run_stride` apart: such as some of the heads of each token. */
typedef struct carpool_blocks {
    uint64_t offset;
    uint64_t stride; /* 0: the blocks are adjacent */
    uint64_t count;  /* 0: as many as fit */
    uint64_t run_size, run_stride;
} carpool_blocks;

typedef struct carpool_layer {
    carpool_region *local;
    carpool_remote *remote;
    uint64_t block_size;
    carpool_blocks local_blocks;
    carpool_blocks remote_blocks;
} carpool_layer;

typedef enum carpool_operation {
    CARPOOL_FETCH = 0, /* the only one that a read-only region allows */
    CARPOOL_ADD = 1,
    CARPOOL_SWAP = 2,
    CARPOOL_COMPARE_SWAP = 3,
    CARPOOL_AND = 4,
    CARPOOL_OR = 5,
    CARPOOL_XOR = 6,
} carpool_operation;

/* On an aligned word of a peer's region. On the host it is atomic with the processor's own atomics
 * and with every other peer's. A word on a card must be mapped, and NVIDIA's: -ENOTSUP otherwise.
 */
typedef struct carpool_atomic {
    carpool_remote *remote;
    uint64_t offset;
    carpool_operation operation;
    uint32_t bits; /* 32, or 64, for which 0 stands too */
    uint64_t value;
    uint64_t compare;
} carpool_atomic;

typedef struct carpool_request_options {
    size_t struct_size;
    /* If not NULL, sent to the peer once every byte is applied. It cannot be called back, so it may
     * arrive although the request is cancelled or passes its deadline just then. */
    const void *notify;
    size_t notify_size;
    double deadline;              /* seconds from now; default 60, or CARPOOL_FOREVER */
    const carpool_atomic *signal; /* if not NULL: done after every byte, before the notification */
    /* If a card is named, nothing moves until the work now queued on its stream has ended. */
    const char *stream_device;
    void *stream;
} carpool_request_options;

/* These check and copy their arguments, and return at once; small requests complete inline. A
 * refused request moves nothing. Neither the parts of a request nor requests are ordered. */
int carpool_peer_write(carpool_peer *peer, carpool_region *local, carpool_remote *remote,
                       const carpool_span *spans, size_t count,
                       const carpool_request_options *options, carpool_request **request);
int carpool_peer_read(carpool_peer *peer, carpool_region *local, carpool_remote *remote,
                      const carpool_span *spans, size_t count,
                      const carpool_request_options *options, carpool_request **request);

/* These move block local_ids[i] to or from block remote_ids[i], in every layer. */
int carpool_peer_write_blocks(carpool_peer *peer, const carpool_layer *layers, size_t layer_count,
                              const uint64_t *local_ids, const uint64_t *remote_ids, size_t count,
                              const carpool_request_options *options, carpool_request **request);
int carpool_peer_read_blocks(carpool_peer *peer, const carpool_layer *layers, size_t layer_count,
                             const uint64_t *local_ids, const uint64_t *remote_ids, size_t count,
                             const carpool_request_options *options, carpool_request **request);

/* Sends options->notify alone. Such notifications arrive in the order posted. */
int carpool_peer_notify(carpool_peer *peer, const carpool_request_options *options,
                        carpool_request **request);

/* The options must have no signal. */
int carpool_peer_atomic(carpool_peer *peer, const carpool_atomic *atomic,
                        const carpool_request_options *options, carpool_request **request);

/* 0: every byte is visible at its destination. -ETIMEDOUT: still running. Any other result means
 * that it ended and no longer touches local memory, though its writes may still land at the peer:
 * -ETIME (deadline), -ECANCELED (cancelled or fenced), -ESTALE (deregistered), -EFAULT (a page of
 * an elastic buffer is not committed), -ECONNRESET. */
int carpool_request_wait(carpool_request *request, double timeout);
bool carpool_request_done(carpool_request *request);

/* After a success: what the word of its atomic or its signal held before. */
uint64_t carpool_request_value(const carpool_request *request);

/* After a success: a handle, to be closed, to the peer that it connected to. Otherwise NULL. */
carpool_peer *carpool_request_peer(carpool_request *request);

/* Returns once the request has ended. One that had already ended keeps its result. */
void carpool_request_cancel(carpool_request *request);

/* Does not cancel a transfer. */
void carpool_request_close(carpool_request *request);

typedef struct carpool_notification {
    carpool_peer *peer; /* a handle to the sender; set it to NULL to keep that handle */
    const void *data;
    size_t size;
} carpool_notification;

/* Takes the oldest notification: -ETIMEDOUT if none comes. */
int carpool_notification_receive(carpool_engine *engine, double timeout,
                                 carpool_notification **notification);
void carpool_notification_close(carpool_notification *notification);

#ifdef __cplusplus
}
#endif

#endif
