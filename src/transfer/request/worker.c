/* The threads that copy for the transports that have a `move`. They start when first needed. */
#include "transfer/request/batch.h"
#include "transfer/request/pages.h"

#define GATE_REFUSED 1
#define PAGE_REFUSED 2

typedef struct workers {
    unsigned count;
    request_queue queue;
    bell bell;
} workers;

static workers *workers_of(const carpool_engine *engine) {
    return STATE_OF(OF_ENGINE, engine, worker_service);
}

/* Between different devices, the bytes pass through pinned memory. Each worker has a chunk at some
 * stage of that, so the stages overlap. */
static int move(chunk *chunk) {
    const device *near = chunk->layer->local->card, *far = chunk->remote->card;
    const transport *transport = chunk->remote->transport;
    if (near == far)
        return transport->move(chunk);
    struct iovec parts[CHUNK_PIECES];
    char *piece = NULL;
    bool is_bulk = chunk->size > STAGING_SIZE;
    int status = (is_bulk ? reach_bulk_take : reach_staging_take)(far ? far : near, &piece);
    if (status < 0)
        return status;
    chunk_redirect(chunk, piece, parts);
    if (chunk->write)
        status = staging_copy(near, parts, chunk->count, piece, true);
    if (status == 0)
        status = transport->move(chunk);
    if (status == 0 && !chunk->write)
        status = staging_copy(near, parts, chunk->count, piece, false);
    (is_bulk ? reach_bulk_give : reach_staging_give)(far ? far : near, piece);
    return status;
}

static int move_inside_page_gate(chunk *chunk) {
    gate *gate = page_gate_after(chunk->remote->gate);
    uint32_t ticket = page_gate_enter(gate);
    int status = chunk_has_remote_pages(chunk) ? move(chunk) : PAGE_REFUSED;
    gate_leave(gate, ticket);
    return status;
}

static bool enter_gates(const layer *layer) {
    if (!gate_enter(&layer->local->gate, 0))
        return false;
    if (gate_enter(layer->remote->gate, layer->ticket))
        return true;
    gate_leave(&layer->local->gate, 0);
    return false;
}

static void leave_gates(const layer *layer) {
    gate_leave(layer->remote->gate, layer->ticket);
    gate_leave(&layer->local->gate, 0);
}

static int copy_inside_gates(chunk *chunk) {
    if (!enter_gates(chunk->layer))
        return GATE_REFUSED;
    int status = chunk->remote->pages.bits ? move_inside_page_gate(chunk) : move(chunk);
    leave_gates(chunk->layer);
    return status;
}

static int copy_batch_inside_gates(batch *batch, const layer **refusing) {
    size_t entered = 0;
    while (entered < batch->layer_count && enter_gates(*refusing = &batch->layers[entered]))
        entered++;
    int status = entered == batch->layer_count ? batch_move(batch) : GATE_REFUSED;
    while (entered)
        leave_gates(&batch->layers[--entered]);
    batch_clear(batch);
    return status;
}

static int signal_inside_page_gate(const carpool_remote *remote, const frame_atomic *atomic,
                                   uint64_t *old) {
    gate *gate = page_gate_after(remote->gate);
    uint32_t ticket = page_gate_enter(gate);
    word_change change = word_change_of(atomic, remote->address);
    bool is_committed = page_set_covers(&remote->pages, atomic->offset, atomic->width);
    if (is_committed)
        *old = word_apply(&change);
    gate_leave(gate, ticket);
    return is_committed ? 0 : PAGE_REFUSED;
}

static int signal_inside_gate(const layer *layer, const frame_atomic *atomic, uint64_t *old) {
    if (!gate_enter(layer->remote->gate, layer->ticket))
        return GATE_REFUSED;
    const carpool_remote *remote = layer->remote;
    word_change change = word_change_of(atomic, remote->address);
    int status = 0;
    if (remote->card)
        status = reach_atomic(remote->card, &change, old);
    else if (remote->pages.bits)
        status = signal_inside_page_gate(remote, atomic, old);
    else
        *old = word_apply(&change);
    gate_leave(remote->gate, layer->ticket);
    return status;
}

/* Each chunk that is staged costs a call and a wait, so those are larger. */
static uint64_t next_chunk_limit(const carpool_request *request) {
    const layer *layer = &request->layers[request->next.layer];
    return layer->local->card || layer->remote->card ? BULK_STAGING_SIZE
                                                     : layer->remote->transport->chunk_limit;
}

void worker_step(carpool_request *request) {
    chunk chunk;
    batch batch;
    bool copies = request_has_bytes_left(request), batched = batch_take(request, &batch);
    if (copies && !batched) {
        request_take_chunk(request, next_chunk_limit(request), &chunk);
    } else if (!copies) {
        chunk.layer = &request->layers[request->layer_count];
        request->signals = false;
    }
    request->copying++;
    if (request->queue) /* one that its poster copies is not queued for others */
        request_advance(request);
    engine_release(request->engine);
    int status = batched  ? copy_batch_inside_gates(&batch, &chunk.layer)
                 : copies ? copy_inside_gates(&chunk)
                          : signal_inside_gate(chunk.layer, &request->atomic, &request->value);
    engine_lock(request->engine);
    if (status > 0)
        request_fail_refused(request, chunk.layer, status == PAGE_REFUSED ? EFAULT : 0);
    else if (status < 0)
        request_fail_copying(request, status);
    request->copying--;
}

static void work(void *context) {
    carpool_engine *engine = context;
    while (!engine->closed) {
        carpool_request *request = request_pick(&workers_of(engine)->queue);
        if (request) {
            worker_step(request);
            request_advance(request);
        } else {
            engine_wait(engine, &workers_of(engine)->bell, NEVER);
        }
    }
}

void workers_submit(carpool_request *request) {
    carpool_engine *engine = request->engine;
    if (!request_enqueue(request, &workers_of(engine)->queue))
        return;
    uint64_t wanted = batch_estimate(request) ?: request->size / WORKER_CHUNK + 1;
    wanted = MIN(wanted, engine->thread_limit);
    /* Requests that wait behind another should not leave threads idle. */
    if (TAILQ_FIRST(&workers_of(engine)->queue) != request)
        wanted = engine->thread_limit;
    while (workers_of(engine)->count < wanted &&
           engine_spawn(engine, "carpool-copy", true, work, engine) == 0)
        workers_of(engine)->count++;
    if (workers_of(engine)->count == 0)
        request_fail(request, EAGAIN, "%s", carpool_error());
    else if (wanted == 1)
        bell_ring_one(&workers_of(engine)->bell);
    else
        bell_ring(&workers_of(engine)->bell);
}

static void start(carpool_engine *engine) {
    TAILQ_INIT(&workers_of(engine)->queue);
}

static void stop(carpool_engine *engine) {
    bell_ring(&workers_of(engine)->bell);
}

service worker_service = {.sizes[OF_ENGINE] = sizeof(workers), .start = start, .stop = stop};
