/* Waiting for a request, and the rest of its handle. Each function takes the lock if it needs it.
 */
#include "transfer/link/progress.h"
#include "transfer/request/request.h"

/* Gives 0 once the request has ended. */
static int await_end(carpool_request *request, instant deadline) {
    if (request->polled) {
        engine_lock(request->engine);
        progress_await(request->engine, request->peer, request_is_over, request,
                       MIN(deadline, request->deadline));
        engine_release(request->engine);
    }
    for (bool overdue = false;;) {
        uint32_t seen = bell_read(&request->bell);
        if (request_has_ended(request))
            return 0;
        if (!overdue && clock_now() >= request->deadline) {
            overdue = true;
            engine_lock(request->engine);
            request_is_live(request);
            engine_unlock(request->engine);
            continue;
        }
        int status =
            bell_wait(&request->bell, seen, overdue ? deadline : MIN(deadline, request->deadline));
        if (status == -EINTR || (status < 0 && (overdue || deadline < request->deadline)))
            return status;
    }
}

int carpool_request_wait(carpool_request *request, double timeout) {
    if (!request_has_ended(request)) {
        int status = engine_check_process(request->engine);
        if (status == 0)
            status = await_end(request, deadline_after(timeout));
        if (status < 0)
            return status == -ETIMEDOUT ? fail(ETIMEDOUT, "the request is still running") : status;
    }
    return request->status ? fail(-request->status, "%s",
                                  request->error ? request->error : "the request failed")
                           : 0;
}

bool carpool_request_done(carpool_request *request) {
    return request_has_ended(request) || engine_is_inherited(request->engine) ||
           await_end(request, 0) == 0;
}

void carpool_request_cancel(carpool_request *request) {
    if (request_has_ended(request) || engine_is_inherited(request->engine))
        return;
    engine_lock(request->engine);
    request_fail(request, ECANCELED, "the request was cancelled");
    engine_unlock(request->engine);
    wait_defer_interrupts(true);
    await_end(request, NEVER);
    wait_defer_interrupts(false);
}

void carpool_request_close(carpool_request *request) {
    if (!request || request == &request_completed || engine_is_inherited(request->engine))
        return;
    carpool_engine *engine = request->engine;
    engine_lock(engine);
    request_drop(request);
    engine_unlock(engine);
}

uint64_t carpool_request_value(const carpool_request *request) {
    return request_has_ended(request) ? request->value : 0;
}

void carpool_private_request_watch(carpool_request *request, request_watcher *watcher) {
    bool ended = request_has_ended(request) || engine_is_inherited(request->engine);
    if (!ended) {
        engine_lock(request->engine);
        ended = request_has_ended(request);
        if (!ended) {
            watcher->next = request->watchers;
            request->watchers = watcher;
        }
        if (!ended && request->peer)
            link_unmute(request->peer);
        engine_release(request->engine);
    }
    if (ended)
        watcher->ended(watcher);
}

bool carpool_private_request_has_ended(const carpool_request *request) {
    return request_has_ended(request);
}
