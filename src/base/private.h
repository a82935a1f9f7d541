/* What libcarpool exports to Carpool's own command and extension, beyond carpool.h. These symbols
 * are under a private version node and may change in any release. */
#pragma once

#include <carpool.h>
#include <stdatomic.h>
#include <sys/queue.h>
#include <sys/uio.h>

#define ERROR_CAPACITY 1024

/* One per thread for the whole process, however many copies of this floor are linked. */
typedef struct thread_state {
    uint64_t id; /* never 0, and never used again */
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

/* Whether this user published it through the same socket, or an administrator did. */
bool carpool_private_segment_is_trusted(const carpool_segment *segment);

/* Writes new memory piece by piece as it is backed, while each piece is still in the cache. `fill`
 * runs on several threads, and must put every byte from `start` to `end` at `to`. `report` may be
 * NULL, and runs on the caller's thread between pieces. */
typedef struct filler {
    int (*fill)(void *context, char *to, uint64_t start, uint64_t end);
    void (*report)(void *context);
    void *context;
} filler;

int carpool_private_reserve_and_fill(carpool_segment *draft, uint64_t size, const filler *filler);

/* Lets others have a draft's name now, though the handle and its memory live on. Does nothing to an
 * attachment. If this fails, closing the handle still frees the name. */
int carpool_private_abandon_draft(carpool_segment *segment);

/* Gives the newest version without attaching to it, or waking it. The handle has no memory: it can
 * only be described, asked for its table, and closed. */
int carpool_private_segment_peek(const char *name, const char *device, carpool_segment **segment);

/* For an allocator that keeps its own cache under a process-wide lock: a spare extent is not
 * zeroed, and the call does not wait for this process's other turns, which may need that lock. */
int carpool_private_buffer_alloc(uint64_t size, const carpool_buffer_options *options,
                                 bool for_allocator, carpool_buffer **buffer);

/* For such an allocator, whenever it has changed what it hands out of a buffer. One of which
 * nothing is in use is not saved, and a constant one that is in use is saved once more. */
int carpool_private_buffer_note_use(carpool_buffer *buffer, bool is_used);

/* Says that a graph's capture has begun on a stream, or with NULL that one has ended. Until then,
 * closings on that device are postponed, and other calls that would wait for it fail. */
int carpool_private_capture(const char *device, void *stream);

/* Fails as an allocation would for its options alone. */
int carpool_private_buffer_check(const carpool_buffer_options *options);

struct hold;

/* Counts host memory that the caller makes itself against the pool and the quotas, as a buffer that
 * never sleeps. Refunding NULL does nothing. */
int carpool_private_charge(uint64_t size, struct hold **charge);
void carpool_private_refund(struct hold *charge);

/* What this process has at an address. All is zero if that is not pool memory. */
typedef struct memory_facts {
    bool attached; /* it is in a segment that is open */
    bool asleep;
    bool is_buffer;
    const carpool_group *group; /* only to compare; NULL for the default group */
} memory_facts;

memory_facts carpool_private_inspect(const void *address);

/* On whose behalf a turn begins. It is nested in the open turn whose label is `outer`, in what that
 * is nested in, and, unless it is awaited, in the turns of the same thread. 0 matches nothing. */
typedef struct turn_origin {
    uint64_t label, outer;
    uint64_t thread; /* a thread_state's id */
    bool awaited;
} turn_origin;

int carpool_private_turn_begin(carpool_group *group, double timeout,
                               const carpool_turn_options *options, const turn_origin *origin,
                               carpool_turn **turn);

/* Keeps a group from sleeping without the daemon's word, or lets it again. False, and nothing is
 * kept, if some of it is asleep. */
bool carpool_private_keep_awake(carpool_group *group, bool keep);

struct job_settings;
struct allowance;

/* A job is given by its name, or by the pid of one of its tenants. NULL is this process's. */
int carpool_private_set_job(const char *job, const struct job_settings *change);
int carpool_private_command_job(const char *job, bool wake, double timeout);

/* Unless the environment names a job, later connections join the one with this name and run. */
void carpool_private_suggest_job(const char *name, uint64_t run);

/* Gives the job the settings in the environment, and keeps this process in it across an exec. */
int carpool_private_anchor(void);

/* See protocol/board.h. The caller owns the fds. These two wait for the daemon for about a second.
 * `size` is the device's. */
int carpool_private_take_seat(const char *uuid, bool may_start_daemon, int *board, int *bell,
                              uint32_t *index);
int carpool_private_measure(const char *uuid, uint64_t size, struct allowance *allowance);

/* `table` is the memfd of a kernel_table, or -1. The form without it stays, since a program may
 * load another release's libcarpool than the one that 'carpool run' came with. */
int carpool_private_take_seat_with_table(const char *uuid, bool may_start_daemon, int table,
                                         int *board, int *bell, uint32_t *index);

/* Gives the fd of an overview (see protocol/overview.h), or a failure. For one who is `watching`,
 * no daemon is started, and the overview has the segments. */
int carpool_private_overview(bool watching, double timeout);

/* Gives the fd of a blob of kernel_listings, or a failure. `tenant` is a tenant_record's id. */
int carpool_private_list_kernels(uint64_t tenant, size_t *record_size);

/* How many requests this process has sent to daemons. */
uint64_t carpool_private_message_count(void);

#define ENGINE_KEY_SIZE 32

/* With a key in place of the user's secret, unless that is NULL. */
int carpool_private_engine_create(const carpool_engine_options *options, const uint8_t *key,
                                  carpool_engine **engine);

/* A handle of a TCP link that the engine at that address has opened to this one, or NULL. If the
 * link is still being made, this waits a little. */
carpool_peer *carpool_private_peer_accepted(carpool_engine *engine, const char *address);

/* A key from the user's secret and a salt, each of ENGINE_KEY_SIZE. */
int carpool_private_secret_derive(const char *purpose, const uint8_t *salt, uint8_t *derived);

/* Where kernels on `card`, a uuid, find a peer's region on a card. NULL if they cannot. */
void *carpool_private_remote_mapping(const carpool_remote *remote, const char *card,
                                     bool *takes_atomics);

/* Over tcp, atomics and requests of up to this size between host regions are applied in the order
 * posted. */
#define ORDERED_BYTES 4096

/* Its function is called once: at once, or when the request ends. That must not block, or use the
 * engine. */
typedef struct request_watcher {
    struct request_watcher *next;
    void (*ended)(struct request_watcher *);
} request_watcher;

void carpool_private_request_watch(carpool_request *request, request_watcher *watcher);

/* Unlike carpool_request_done(), it never takes a lock. */
bool carpool_private_request_has_ended(const carpool_request *request);

/* A bundle is a frame of small accesses, which are applied in the order sent. It is not a request:
 * it has no deadline, and needs neither memory nor a reply. See protocol/peer_protocol.h. */

/* The grant by which entries name a remote; or 0 if bundles cannot reach it. */
uint64_t carpool_private_remote_grant(const carpool_remote *remote);

/* Says that a bundle, and all before it, has been applied. The caller sets the first two fields,
 * and keeps it until it has come. */
typedef struct receipt {
    void *fetched;
    size_t size;
    const char *failure;   /* why the link has ended instead, or NULL */
    _Atomic bool has_come; /* released after the rest */
    STAILQ_ENTRY(receipt) link;
} receipt;

/* The bytes are free when these return. While too much is waiting for the socket, they do nothing
 * and give -EAGAIN. `wanted` may be NULL. The second is a put of up to FRAME_DATA_LIMIT that is
 * sent from where it is, in order with the bundles. */
int carpool_private_bundle_send(carpool_peer *peer, struct iovec entries, receipt *wanted);
int carpool_private_bundle_put(carpool_peer *peer, uint64_t grant, uint64_t offset,
                               struct iovec bytes);

/* One round of a wait for something that peers do: the caller reads the sockets, in the place of
 * the engine's thread. If nothing has come, it sleeps until something does, for at most `patience`
 * nanoseconds. Gives whether anything came. */
bool carpool_private_engine_drive(carpool_engine *engine, int64_t patience);

/* Gives the sockets back to the engine's thread now. Otherwise that takes about a millisecond. */
void carpool_private_engine_hand_back(carpool_engine *engine);
