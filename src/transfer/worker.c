/* The threads that copy for the mapped and copy transports. They start when first needed. */
#include "transfer/request.h"

/* Large enough to hide the lock, and small enough that a fence or a cancel waits for microseconds.
 */
#define CHUNK_BYTES (512 * KIB)

#define GATE_REFUSED 1

static int copy_inside_gates(const chunk *chunk) {
    const lane *lane = chunk->lane;
    int status = GATE_REFUSED;
    if (!gate_enter(&lane->local->gate, 0))
        return status;
    if (gate_enter(lane->remote->gate, lane->ticket)) {
        status = lane->remote->transport->move(chunk);
        gate_leave(lane->remote->gate, lane->ticket);
    }
    gate_leave(&lane->local->gate, 0);
    return status;
}

void worker_copy_chunk(carpool_request *request) {
    chunk chunk;
    request_take_chunk(request, CHUNK_BYTES, &chunk);
    request->copying++;
    if (request->queue) /* one that its poster copies is not queued for others */
        request_advance(request);
    engine_unlock(request->engine);
    int status = copy_inside_gates(&chunk);
    engine_lock(request->engine);
    if (status == GATE_REFUSED)
        request_fail_refused(request, chunk.lane, 0);
    else if (status == -ECONNRESET)
        request_fail_disconnected(request);
    else if (status < 0)
        request_fail(request, -status, "cannot copy to or from %s: %s", request->peer->address,
                     carpool_error());
    request->copying--;
}

static void *work(void *context) {
    carpool_engine *engine = context;
    engine_lock(engine);
    while (!engine->closed) {
        carpool_request *request = request_first_live(&engine->work);
        if (request) {
            worker_copy_chunk(request);
            request_advance(request);
        } else {
            engine_wait(engine, &engine->work_bell, NEVER);
        }
    }
    engine->references--;
    engine_unlock(engine);
    return NULL;
}

void workers_summon(carpool_request *request) {
    carpool_engine *engine = request->engine;
    uint64_t wanted = MIN(request->size / CHUNK_BYTES + 1, engine->thread_limit);
    /* Requests that wait behind another should not leave threads idle. */
    if (TAILQ_FIRST(&engine->work) != request)
        wanted = engine->thread_limit;
    while (engine->worker_count < wanted && thread_start(&engine->workers[engine->worker_count],
                                                         "carpool-copy", work, engine) == 0) {
        engine->worker_count++;
        engine->references++;
    }
    if (engine->worker_count == 0)
        request_fail(request, EAGAIN, "%s", carpool_error());
    else if (wanted == 1)
        bell_ring_one(&engine->work_bell);
    else
        bell_ring(&engine->work_bell);
}
