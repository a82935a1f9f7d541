/* Requests that follow the work on a device's stream. One thread polls their events, since a
 * blocking wait could neither be given up nor serve several streams. */
#include "transfer/request.h"

#include <stdlib.h>

#define LONGEST_BACKOFF 32 /* rounds, so about 0.1 ms */

typedef struct marker {
    STAILQ_ENTRY(marker) link;
    const device *card;
    void *event;
    carpool_request *request;
} marker;

int marker_create(const char *name, void *stream, marker **created) {
    const device *card = NULL;
    int status = device_find(name, &card);
    if (status != 0)
        return status;
    if (device_on_host(card))
        return fail(EINVAL, "a request can follow a stream only on a card, not on %s", card->name);
    marker *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return fail_no_memory();
    *fresh = (marker){.card = card};
    status = reach_event_record(card, stream, &fresh->event);
    if (status < 0)
        free(fresh);
    else
        *created = fresh;
    return status < 0 ? fail_while(status, "cannot follow the stream") : 0;
}

static void finish(marker *marker, int status) {
    carpool_request *request = marker->request;
    if (status < 0)
        request_fail(request, -status, "cannot follow the stream: %s", carpool_error());
    request->marked = false;
    request_check_gates(request);
    request_land(request);
    free(marker);
}

/* Gives whether it has gone. */
static bool look_at_first(carpool_engine *engine) {
    marker *first = STAILQ_FIRST(&engine->markers);
    bool ended = request_has_ended(first->request);
    engine_release(engine);
    int status = ended ? 1 : reach_event_query(first->card, first->event);
    if (status)
        reach_event_destroy(first->card, first->event);
    engine_lock(engine);
    STAILQ_REMOVE_HEAD(&engine->markers, link);
    if (status)
        finish(first, status);
    else
        STAILQ_INSERT_TAIL(&engine->markers, first, link);
    return status;
}

static void watch_markers(void *context) {
    carpool_engine *engine = context;
    for (unsigned round = 0; !engine->closed || !STAILQ_EMPTY(&engine->markers);) {
        size_t count = 0;
        const marker *each = NULL;
        STAILQ_FOREACH(each, &engine->markers, link)
            count++;
        while (count--)
            round = look_at_first(engine) ? 0 : MIN(round, LONGEST_BACKOFF);
        if (!STAILQ_EMPTY(&engine->markers))
            engine_backoff(engine, &round, NEVER);
        else if (!engine->closed)
            engine_wait(engine, &engine->marker_bell, NEVER);
    }
}

void marker_hold_up(marker *marker, carpool_request *request) {
    carpool_engine *engine = request->engine;
    marker->request = request;
    request->marked = true;
    request_take_off(request);
    int status = engine->has_marker_thread && !engine->closed
                     ? 0
                     : engine_spawn(engine, "carpool-marker", true, watch_markers, engine);
    if (status < 0) {
        reach_event_destroy(marker->card, marker->event);
        finish(marker, engine->closed ? -ECANCELED : status);
        return;
    }
    engine->has_marker_thread = true;
    STAILQ_INSERT_TAIL(&engine->markers, marker, link);
    bell_ring(&engine->marker_bell);
}
