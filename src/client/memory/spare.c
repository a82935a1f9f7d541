#include "client/memory/spare.h"

#include "client/memory/exposure.h"
#include "client/session/agent.h"
#include "client/session/page.h"

#define MAX_SPARES 32
#define LIFETIME (2 * SECOND)
/* Pinning host memory takes longer than copying to it, and a group in turns will soon sleep again.
 * For that reason, too, copies do not count towards the most. The pool bounds them. */
#define LIFETIME_OF_A_COPY (600 * SECOND)

/* All under tables_lock(). */
static TAILQ_HEAD(spare_list,
                  reservation) spares = TAILQ_HEAD_INITIALIZER(spares); /* newest first */
static size_t spare_count;                                              /* without the copies */
static bool expiry_posted;

static bool is_copy(const reservation *memory) {
    return reservation_backing(memory)->hold->flags & FLAG_COPY;
}

static reservation *oldest_buffer(void) {
    reservation *each = TAILQ_LAST(&spares, spare_list);
    while (is_copy(each))
        each = TAILQ_PREV(each, spare_list, spare_link);
    return each;
}

static void unlist(reservation *memory) {
    TAILQ_REMOVE(&spares, memory, spare_link);
    spare_count -= !is_copy(memory);
}

static void release(reservation *memory) {
    const device *device = memory->device;
    bool was_copy = is_copy(memory);
    uint64_t bytes = memory->size;
    reservation_destroy(memory);
    tables_lock();
    page_count_spare(device, was_copy, -bytes);
    tables_unlock();
}

static int trim(carpool_group *none) {
    spare_release(none, NEVER);
    return 0;
}

static void expire(deferred *work) {
    spare_release(NULL, clock_now());
    tables_lock();
    expiry_posted = !TAILQ_EMPTY(&spares);
    if (expiry_posted)
        agent_post_again(work);
    tables_unlock();
}

static void reset_in_child(void) {
    TAILQ_INIT(&spares);
    spare_count = 0;
    expiry_posted = false;
}

/* Under tables_lock(). */
static void start_expiry(void) {
    static fork_watcher forks = {.in_child = reset_in_child};
    static deferred expiry = {.run = expire};
    tables_watch_forks(&forks);
    agent_set_handler(ORDER_TRIM, trim);
    agent_post(&expiry);
    expiry_posted = true;
}

bool spare_keep(reservation *memory) {
    if (!memory->reusable || reservation_backing(memory)->exported || memory->asleep)
        return false;
    if (!is_copy(memory))
        exposures_end(memory);
    backing_drop_saved(reservation_backing(memory));
    memory->lost = memory->unused = false;
    memory->spare_until = clock_now() + (is_copy(memory) ? LIFETIME_OF_A_COPY : LIFETIME);
    tables_lock();
    if (!expiry_posted)
        start_expiry();
    bool kept = page_count_spare(memory->device, is_copy(memory), memory->size);
    reservation *oldest =
        kept && !is_copy(memory) && spare_count == MAX_SPARES ? oldest_buffer() : NULL;
    if (oldest)
        unlist(oldest);
    if (kept) {
        TAILQ_INSERT_HEAD(&spares, memory, spare_link);
        spare_count += !is_copy(memory);
    }
    tables_unlock();
    if (oldest)
        release(oldest);
    return kept;
}

reservation *spare_take(const carpool_group *group, const device *device, uint64_t size) {
    reservation *each = NULL, *best = NULL;
    tables_lock();
    TAILQ_FOREACH(each, &spares, spare_link)
        if (each->group == group && each->device == device &&
            !reservation_backing(each)->hold->declared && each->size >= size &&
            each->size - size <= size / 16 && (!best || each->size < best->size))
            best = each;
    if (best) {
        unlist(best);
        page_count_spare(device, is_copy(best), -best->size);
        best->references = 1;
    }
    tables_unlock();
    return best;
}

void spare_release(const carpool_group *group, instant until) {
    for (;;) {
        tables_lock();
        reservation *each = TAILQ_FIRST(&spares);
        while (each && (each->spare_until > until || (group && each->group != group)))
            each = TAILQ_NEXT(each, spare_link);
        if (each)
            unlist(each);
        tables_unlock();
        if (!each)
            return;
        release(each);
    }
}
