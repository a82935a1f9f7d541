/* Checks what a program posts, and makes a request of it. Nothing here needs the lock. */
#include "base/copy.h"
#include "base/fork.h"
#include "client/session/traffic.h"
#include "transfer/request/request.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_DEADLINE 60.0
#define MAX_ITEMS ((size_t)1 << 28)
#define MAX_LAYERS ((size_t)1 << 20)

static int check_remote(const carpool_peer *peer, const carpool_remote *remote, bool write) {
    if (!remote || remote->peer != peer)
        return fail(EINVAL, "the remote region was not opened through this peer");
    if (write && !(remote->offer.flags & OFFER_WRITABLE))
        return fail(EACCES, "%s registered the region \"%s\" for reading only", peer->address,
                    remote->name);
    return 0;
}

static int check_ends(const carpool_peer *peer, const carpool_region *local,
                      const carpool_remote *remote, bool write) {
    if (!local || local->engine != peer->engine)
        return fail(EINVAL, "the local region is not registered with the peer's engine");
    int status = check_remote(peer, remote, write);
    if (status == 0 && !write && local->read_only)
        return fail(EINVAL, "the local region is read-only memory, so nothing can be read into it");
    return status;
}

static bool span_fits(const carpool_span *span, const carpool_region *local,
                      const carpool_remote *remote) {
    return range_fits(span->local_offset, span->length, local->size) &&
           range_fits(span->remote_offset, span->length, remote->offer.size);
}

static int check_atomic(const carpool_peer *peer, const carpool_atomic *atomic,
                        frame_atomic *made) {
    const carpool_remote *remote = atomic->remote;
    uint32_t bits = atomic->bits ? atomic->bits : 64, width = bits / 8;
    if ((unsigned)atomic->operation > CARPOOL_XOR || (bits != 32 && bits != 64))
        return fail(EINVAL, "an atomic is a carpool_operation on 32 or 64 bits");
    int status = check_remote(peer, remote, atomic->operation != CARPOOL_FETCH);
    if (status != 0)
        return status;
    if (!range_fits(atomic->offset, width, remote->offer.size))
        return fail(EINVAL,
                    "the word at offset %" PRIu64
                    " is outside the remote region, which has %" PRIu64 " bytes",
                    atomic->offset, remote->offer.size);
    if ((remote->offer.misalignment + atomic->offset) % width)
        return fail(EINVAL, "the word at offset %" PRIu64 " is not aligned to %u bytes",
                    atomic->offset, width);
    if ((remote->offer.flags & OFFER_ON_CARD) && !remote->has_card_atomics)
        return fail(ENOTSUP,
                    "a word on a card takes atomics only if it is NVIDIA's, and mapped with "
                    "them; keep such words in host memory");
    *made = (frame_atomic){atomic->offset, atomic->value, atomic->compare,
                           .operation = (uint8_t)atomic->operation, .width = (uint8_t)width};
    return 0;
}

/* A request that is being made. */
typedef struct posting {
    carpool_request_options options;
    carpool_request *request;
} posting;

static int allocate(carpool_peer *peer, bool write, size_t layer_count, size_t items,
                    posting *job) {
    const carpool_request_options *options = &job->options;
    frame_atomic atomic = {0};
    int status = engine_check_process(peer->engine);
    if (status == 0 && options->signal)
        status = check_atomic(peer, options->signal, &atomic);
    if (status < 0)
        return status;
    size_t notify_size = options->notify ? options->notify_size : 0;
    if (notify_size > CARPOOL_MAX_NOTIFICATION)
        return fail(EINVAL, "a notification has at most %d bytes", CARPOOL_MAX_NOTIFICATION);
    if (layer_count > MAX_LAYERS || items > MAX_ITEMS)
        return fail(EINVAL, "a request has at most %zu layers, and %zu spans or ids", MAX_LAYERS,
                    MAX_ITEMS);
    size_t all_layers = layer_count + (options->signal != NULL);
    carpool_request *request = job->request = malloc(sizeof *request + all_layers * sizeof(layer) +
                                                     items * sizeof(carpool_span) + notify_size);
    if (!request)
        return fail_no_memory();
    *request = (carpool_request){
        .engine = peer->engine,
        .deadline = deadline_after(options->deadline != 0 ? options->deadline : DEFAULT_DEADLINE),
        .peer = peer,
        .write = write,
        .signals = options->signal,
        .atomic = atomic,
        .notify_size = notify_size,
        .layer_count = layer_count,
        .all_layers = all_layers};
    request->items = (carpool_span *)(request->layers + all_layers);
    if (options->signal)
        request->layers[layer_count] = (layer){.remote = options->signal->remote};
    if (options->notify)
        request->notify = memcpy(request->items + items, options->notify, notify_size);
    return 0;
}

static int read_options(const carpool_request_options *given, posting *job) {
    job->request = NULL;
    int status = options_read(&job->options, sizeof job->options, given);
    if (status == 0 && job->options.stream && !job->options.stream_device)
        return fail(EINVAL, "a stream needs its device");
    return status;
}

static int start_or_free(int status, const posting *job, carpool_request **posted) {
    struct stream_event *event = NULL;
    if (status == 0 && job->options.stream_device)
        status = stream_event_create(job->options.stream_device, job->options.stream, &event);
    if (status != 0) {
        free(job->request);
        return status;
    }
    request_start(job->request, event);
    *posted = job->request;
    return 0;
}

static int refuse_span(size_t index, const carpool_span *span, const layer *layer) {
    bool local = !range_fits(span->local_offset, span->length, layer->local->size);
    return fail(EINVAL,
                "span %zu (offset %" PRId64 ", length %" PRId64 ") is outside the %s region, "
                "which has %" PRIu64 " bytes",
                index, (int64_t)(local ? span->local_offset : span->remote_offset),
                (int64_t)span->length, local ? "local" : "remote",
                local ? layer->local->size : layer->remote->offer.size);
}

static int post_spans(carpool_peer *peer, bool write, carpool_region *local, carpool_remote *remote,
                      const carpool_span *spans, size_t count,
                      const carpool_request_options *options, carpool_request **posted) {
    posting job;
    int status = read_options(options, &job);
    if (status == 0)
        status = check_ends(peer, local, remote, write);
    if (status == 0)
        status = allocate(peer, write, 1, count, &job);
    if (status != 0)
        return status;
    carpool_request *request = job.request;
    request->layers[0] =
        (layer){.local = local, .remote = remote, .near.stride = 1, .far.stride = 1, .unit = 1};
    for (size_t i = 0; i < count && status == 0; i++) {
        carpool_span span = spans[i]; /* checked and used from one copy */
        if (!span_fits(&span, local, remote))
            status = refuse_span(i, &span, request->layers);
        request->items[request->item_count] = span;
        request->item_count += span.length != 0;
        request->size += MIN(span.length, UINT64_MAX - request->size);
    }
    return start_or_free(status, &job, posted);
}

/* The commonest small request needs no lock and no allocation. Anything unusual gives false, having
 * moved nothing, and is left to post_spans(). Flattening saves a twentieth of its time. */
__attribute__((flatten)) static inline bool copy_at_once(const carpool_peer *peer, bool write,
                                                         carpool_region *local,
                                                         const carpool_remote *remote,
                                                         const carpool_span *spans, size_t count,
                                                         const carpool_request_options *options) {
    if (count != 1 || !local || !remote || !remote->stays_mapped || local->card ||
        local->suspends || local->pin.pages.bits ||
        (options && (options->struct_size != sizeof *options || options->notify ||
                     options->signal || options->stream_device || options->stream)))
        return false;
    carpool_span span = *spans;
    if (remote->peer != peer || local->engine != peer->engine ||
        peer->engine->generation != fork_generation ||
        atomic_load_explicit(&peer->engine->event_fd, memory_order_relaxed) >= 0 ||
        span.length - 1 >= INLINE_BYTES ||
        (write ? !(remote->offer.flags & OFFER_WRITABLE) : local->read_only) ||
        !span_fits(&span, local, remote) || !gate_enter(&local->gate, 0))
        return false;
    uint32_t ticket = gate_ticket(remote->gate);
    bool entered = gate_enter(remote->gate, ticket);
    if (entered) {
        char *here = local->address + span.local_offset;
        char *there = remote->address + span.remote_offset;
        copy_once(write ? there : here, write ? here : there, span.length);
        gate_leave(remote->gate, ticket);
    }
    gate_leave(&local->gate, 0);
    if (entered) /* between the gates, nothing could overlap with it */
        traffic_count(write, span.length);
    return entered;
}

int carpool_peer_write(carpool_peer *peer, carpool_region *local, carpool_remote *remote,
                       const carpool_span *spans, size_t count,
                       const carpool_request_options *options, carpool_request **request) {
    if (!copy_at_once(peer, true, local, remote, spans, count, options))
        return post_spans(peer, true, local, remote, spans, count, options, request);
    *request = &request_completed;
    return 0;
}

int carpool_peer_read(carpool_peer *peer, carpool_region *local, carpool_remote *remote,
                      const carpool_span *spans, size_t count,
                      const carpool_request_options *options, carpool_request **request) {
    if (!copy_at_once(peer, false, local, remote, spans, count, options))
        return post_spans(peer, false, local, remote, spans, count, options, request);
    *request = &request_completed;
    return 0;
}

/* Gives the bytes from a block's start to its end, or 0 if its runs are not regular. */
static uint64_t reach_of(const carpool_blocks *view, uint64_t block_size) {
    uint64_t gaps = 0;
    if (!view->run_size)
        return block_size;
    if (!block_size || block_size % view->run_size || view->run_stride < view->run_size ||
        __builtin_mul_overflow(block_size / view->run_size - 1, view->run_stride, &gaps) ||
        gaps > UINT64_MAX - view->run_size)
        return 0;
    return gaps + view->run_size;
}

/* Checks a view of a region, and that it has block `highest`, if not NULL. */
static int check_view(const char *whose, const carpool_blocks *view, uint64_t block_size,
                      uint64_t region_size, const uint64_t *highest, side *made) {
    uint64_t reach = reach_of(view, block_size);
    *made = (side){view->offset, view->stride ? view->stride : reach,
                   reach == block_size ? 0 : view->run_size, view->run_stride};
    if (reach == 0 || made->stride < reach)
        return fail(EINVAL, "the %s blocks are empty or overlap, or are not whole runs", whose);
    uint64_t fitting = range_fits(view->offset, reach, region_size)
                           ? (region_size - view->offset - reach) / made->stride + 1
                           : 0;
    if (view->count > fitting)
        return fail(EINVAL, "only %" PRIu64 " of the %" PRIu64 " %s blocks fit in their region",
                    fitting, view->count, whose);
    uint64_t count = view->count ? view->count : fitting;
    if (highest && *highest >= count)
        return fail(EINVAL, "the %s block id %" PRId64 " is outside the %" PRIu64 " blocks", whose,
                    (int64_t)*highest, count);
    return 0;
}

static int make_layer(const carpool_request *request, const carpool_layer *given,
                      const carpool_span *highest, layer *made) {
    *made = (layer){.local = given->local, .remote = given->remote, .unit = given->block_size};
    bool any = request->item_count != 0;
    int status = check_ends(request->peer, given->local, given->remote, request->write);
    if (status == 0)
        status = check_view("local", &given->local_blocks, given->block_size, given->local->size,
                            any ? &highest->local_offset : NULL, &made->near);
    if (status == 0)
        status =
            check_view("remote", &given->remote_blocks, given->block_size,
                       given->remote->offer.size, any ? &highest->remote_offset : NULL, &made->far);
    return status;
}

static int post_blocks(carpool_peer *peer, bool write, const carpool_layer *layers,
                       size_t layer_count, const uint64_t *local_ids, const uint64_t *remote_ids,
                       size_t count, const carpool_request_options *options,
                       carpool_request **posted) {
    if (count && !layer_count)
        return fail(EINVAL, "there are block ids, but no layers");
    posting job;
    int status = read_options(options, &job);
    if (status == 0)
        status = allocate(peer, write, layer_count, count, &job);
    if (status != 0)
        return status;
    carpool_request *request = job.request;
    carpool_span highest = {0};
    for (size_t i = 0; i < count; i++) {
        carpool_span item = request->items[i] = (carpool_span){local_ids[i], remote_ids[i], 1};
        highest.local_offset = MAX(highest.local_offset, item.local_offset);
        highest.remote_offset = MAX(highest.remote_offset, item.remote_offset);
    }
    request->item_count = count;
    for (size_t i = 0; i < layer_count && status == 0; i++) {
        status = make_layer(request, &layers[i], &highest, &request->layers[i]);
        if (status < 0 && layer_count > 1)
            error_prepend("layer %zu", i);
        uint64_t size = 0;
        if (__builtin_mul_overflow(layers[i].block_size, count, &size))
            size = UINT64_MAX;
        request->size += MIN(size, UINT64_MAX - request->size);
    }
    return start_or_free(status, &job, posted);
}

int carpool_peer_write_blocks(carpool_peer *peer, const carpool_layer *layers, size_t layer_count,
                              const uint64_t *local_ids, const uint64_t *remote_ids, size_t count,
                              const carpool_request_options *options, carpool_request **request) {
    return post_blocks(peer, true, layers, layer_count, local_ids, remote_ids, count, options,
                       request);
}

int carpool_peer_read_blocks(carpool_peer *peer, const carpool_layer *layers, size_t layer_count,
                             const uint64_t *local_ids, const uint64_t *remote_ids, size_t count,
                             const carpool_request_options *options, carpool_request **request) {
    return post_blocks(peer, false, layers, layer_count, local_ids, remote_ids, count, options,
                       request);
}

int carpool_peer_notify(carpool_peer *peer, const carpool_request_options *options,
                        carpool_request **posted) {
    posting job;
    int status = read_options(options, &job);
    if (status == 0)
        status = job.options.notify ? allocate(peer, true, 0, 0, &job)
                                    : fail(EINVAL, "the options have no notification");
    return start_or_free(status, &job, posted);
}

int carpool_peer_atomic(carpool_peer *peer, const carpool_atomic *atomic,
                        const carpool_request_options *options, carpool_request **posted) {
    posting job;
    int status = read_options(options, &job);
    if (status == 0 && (!atomic || job.options.signal))
        status = fail(EINVAL, "give one atomic, and no signal");
    job.options.signal = atomic;
    if (status == 0)
        status = allocate(peer, true, 0, 0, &job);
    return start_or_free(status, &job, posted);
}
