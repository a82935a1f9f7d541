/* Streams, the work that is queued on them, and events. */
#include "card.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define TIMES_KEPT 256
#define STEPS_BETWEEN_YIELDS 64

typedef struct work {
    STAILQ_ENTRY(work) link;
    uint64_t serial;
    char *to;
    const char *from;
    int to_place, from_place; /* see card_place_of() */
    int value;
    uint64_t size;
    card_task *step; /* if it is a task */
    void *context;
} work;

struct card_stream {
    LIST_ENTRY(card_stream) link;
    int card;
    STAILQ_HEAD(, work) queue;
    uint64_t tasks_queued, tasks_ended;
    double seconds, seconds_after[TIMES_KEPT]; /* that its tasks have run for */
};

struct card_event {
    card_stream *stream; /* NULL stands for every stream */
    int queries_left;
    uint64_t serial, tasks; /* that it is behind */
};

static LIST_HEAD(, card_stream) streams;
static uint64_t last_serial;

verdict card_stream_create(int ordinal, card_stream **stream) {
    *stream = calloc(1, sizeof **stream);
    if (!*stream)
        abort();
    (*stream)->card = card_at(ordinal);
    STAILQ_INIT(&(*stream)->queue);
    LIST_INSERT_HEAD(&streams, *stream, link);
    return CARD_OK;
}

__attribute__((no_sanitize("address", "thread", "undefined"))) static void
copy_masked(char *to, const char *from, char mask, uint64_t size) {
    uint64_t at = 0, word = 0;
    for (; at + sizeof word <= size; at += sizeof word) {
        __builtin_memcpy(&word, from + at, sizeof word);
        word ^= (uint8_t)mask * (uint64_t)0x0101010101010101;
        __builtin_memcpy(to + at, &word, sizeof word);
    }
    for (; at < size; at++)
        to[at] = (char)(from[at] ^ mask);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static bool crosses_slow_bus(const work *copy, bool up) {
    return copy->from && (copy->to_place > 0) == up && (copy->from_place > 0) != up &&
           getenv("CARPOOL_DOUBLE_SLOW_BUS");
}

static void run_first(card_stream *stream) {
    work *first = STAILQ_FIRST(&stream->queue);
    char mask = (char)((first->to_place > 0) != (first->from_place > 0) ? CARD_RUBBISH : 0);
    if (first->step) {
        double began = now();
        bool more = first->step(stream, first->context);
        stream->seconds += now() - began;
        if (more)
            return;
        stream->seconds_after[++stream->tasks_ended % TIMES_KEPT] = stream->seconds;
    } else if (first->from) {
        copy_masked(first->to, first->from, mask, first->size);
    } else {
        memset(first->to, first->value ^ mask, first->size);
    }
    if (crosses_slow_bus(first, false)) {
        usleep((useconds_t)(first->size * 10000 / MIB));
        card_note("copies", "ae", "down");
    }
    STAILQ_REMOVE_HEAD(&stream->queue, link);
    free(first);
}

/* A stream that has work up to `serial`: `stream`, or if that is NULL any of the card, or of all if
 * that is -1. The choice follows `round`, so that the kernels of two streams take turns. */
static card_stream *find_work(const card_stream *stream, int card, uint64_t serial,
                              unsigned round) {
    card_stream *each = NULL, *found[2] = {NULL, NULL};
    unsigned count = 0;
    LIST_FOREACH(each, &streams, link) {
        const work *first = STAILQ_FIRST(&each->queue);
        if (!first || first->serial > serial ||
            (stream ? each != stream : card >= 0 && each->card != card))
            continue;
        found[0] = found[0] ? found[0] : each;
        found[1] = count++ == round % 2 ? each : found[1];
    }
    return found[1] ? found[1] : found[0];
}

static verdict run_stream(card_stream *stream) {
    while (!STAILQ_EMPTY(&stream->queue))
        run_first(stream); // NOLINT(clang-analyzer-unix.Malloc): it has left the queue
    return CARD_OK;
}

/* Other threads get their calls in between the steps, since a kernel may wait for them. A device
 * that has failed runs nothing more, so a wait that fails has ended the work too. */
static verdict wait_for(const card_stream *stream, int card, uint64_t serial) {
    verdict result = card_begin(false);
    if (result)
        return result;
    serial = MIN(serial, last_serial);
    card_stream *next = NULL;
    for (unsigned round = 1; (next = find_work(stream, card, serial, round)); round++) {
        run_first(next);
        if (round % STEPS_BETWEEN_YIELDS == 0) {
            card_end(CARD_OK);
            sched_yield();
            card_begin(false);
            card_entries--;
        }
    }
    card_end(CARD_OK);
    card_entries--;
    return CARD_CALL(CARD_OK);
}

verdict card_wait(card_stream *stream, int ordinal) {
    card_waits += stream != NULL;
    return wait_for(stream, card_at(ordinal), UINT64_MAX);
}

verdict card_stream_destroy(card_stream *stream) {
    run_stream(stream);
    LIST_REMOVE(stream, link);
    free(stream);
    return CARD_OK;
}

static void append(card_stream *stream, work value) {
    work *fresh = malloc(sizeof *fresh);
    if (!fresh)
        abort();
    *fresh = value;
    fresh->serial = ++last_serial;
    STAILQ_INSERT_TAIL(&stream->queue, fresh, link);
}

void card_queue_task(card_stream *stream, card_task *step, void *context) {
    append(stream, (work){.step = step, .context = context});
    stream->tasks_queued++;
}

verdict card_queue(card_stream *stream, void *to, const void *from, int value, uint64_t size) {
    work job = {.to = card_resolve(stream->card, to, size, true),
                .from = from ? card_resolve(stream->card, from, size, false) : NULL,
                .to_place = card_place_of(to),
                .from_place = from ? card_place_of(from) : 0,
                .value = value,
                .size = size};
    if (!job.to || (from ? !job.from : job.to_place < 0))
        return card_violation("work touches only what is mapped for its card, with that access");
    card_copies += from != NULL;
    if (crosses_slow_bus(&job, true))
        card_note("copies", "ae", "up");
    append(stream, job);
    return job.to_place < 0 || job.from_place < 0 ? run_stream(stream) : CARD_OK;
}

/* They have no order, so the last goes first. */
verdict card_queue_batch(card_stream *stream, void **to, void **from, const size_t *sizes,
                         size_t count) {
    verdict result = REQUIRE(count, CARD_OK);
    for (card_copies -= (int)count - 1; !result && count--;)
        result = card_queue(stream, to[count], from[count], 0, sizes[count]);
    return result;
}

char *card_reach(card_stream *stream, const void *address, uint64_t size, bool write) {
    return card_place_of(address) < 0 ? NULL : card_resolve(stream->card, address, size, write);
}

static bool overlap(const char *a, uint64_t a_size, const char *b, uint64_t b_size) {
    return a && a < b + b_size && b < a + a_size;
}

bool card_is_in_use(const char *bytes, uint64_t size) {
    const card_stream *stream = NULL;
    const work *each = NULL;
    LIST_FOREACH(stream, &streams, link)
        STAILQ_FOREACH(each, &stream->queue, link)
            if (overlap(each->to, each->size, bytes, size) ||
                overlap(each->from, each->size, bytes, size))
                return true;
    return false;
}

static bool exists(const card_stream *stream) {
    const card_stream *each = LIST_FIRST(&streams);
    while (each && each != stream)
        each = LIST_NEXT(each, link);
    return each;
}

bool card_has_kernels(int ordinal) {
    const card_stream *each = LIST_FIRST(&streams);
    while (each && (each->card != card_at(ordinal) || each->tasks_ended == each->tasks_queued))
        each = LIST_NEXT(each, link);
    return each;
}

verdict card_event_create(card_event **event) {
    if (!(*event = calloc(1, sizeof **event)))
        abort();
    card_objects++;
    return CARD_OK;
}

verdict card_event_record(card_event *event, card_stream *stream) {
    *event = (card_event){stream, 3, last_serial, exists(stream) ? stream->tasks_queued : 0};
    return CARD_OK;
}

static bool is_behind_task(const card_event *event) {
    return exists(event->stream) &&
           event->stream->tasks_ended < MIN(event->tasks, event->stream->tasks_queued);
}

verdict card_event_query(card_event *event, bool *happened) {
    bool moves = event->queries_left && !card_has_file("stall");
    if (moves && is_behind_task(event)) {
        run_first(event->stream);
    } else if (moves && --event->queries_left == 0) {
        for (card_stream *next; (next = find_work(event->stream, -1, event->serial, 0));)
            run_first(next);
    }
    *happened = !event->queries_left;
    return CARD_OK;
}

verdict card_event_wait(card_event *event) {
    card_waits++;
    verdict result = wait_for(event->stream, -1, event->serial);
    event->queries_left = 0;
    return result;
}

static bool step_towards(card_stream *waiting, void *context) {
    (void)waiting;
    const card_event *event = context;
    card_stream *next = find_work(event->stream, -1, event->serial, 0);
    if (next)
        run_first(next);
    else
        free(context);
    return next;
}

verdict card_event_follow(const card_event *event, card_stream *stream) {
    if (event->stream == stream || !find_work(event->stream, -1, event->serial, 0))
        return CARD_OK;
    card_event *copy = malloc(sizeof *copy);
    if (!copy)
        abort();
    *copy = *event;
    card_queue_task(stream, step_towards, copy);
    return CARD_OK;
}

static double time_of(const card_event *event) {
    return exists(event->stream) ? event->stream->seconds_after[event->tasks % TIMES_KEPT] : 0;
}

verdict card_event_interval(const card_event *start, const card_event *end, float *milliseconds) {
    *milliseconds = (float)(1000 * (time_of(end) - time_of(start)));
    return REQUIRE(!end->queries_left && start->stream == end->stream, CARD_OK);
}

verdict card_event_destroy(card_event *event) {
    free(event);
    card_objects--;
    return CARD_OK;
}
