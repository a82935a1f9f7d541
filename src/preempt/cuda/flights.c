#include "preempt/cuda/flights.h"

#include <stdlib.h>

#define COSTS 4096
#define TIMED_ONE_IN 32
#define LONGEST_COURSE 16 /* since launches that look alike may differ greatly */
#define POLL_WITH_RIVALS (100 * MICROSECOND)
#define POLL_ALONE (2 * MILLISECOND)

typedef struct flight {
    STAILQ_ENTRY(flight) link;
    cu_event start, end; /* if there is a start, both are timed */
    uint64_t likeness;
    instant expected;
    launch_note note;
} flight;

/* A stream, for as long as it has flights. */
typedef struct course {
    LIST_ENTRY(course) link;
    context *context;
    cu_stream stream;
    uint64_t thread; /* whose own default stream it is, or 0 */
    STAILQ_HEAD(, flight) flights;
    flight *last;
    instant load, first_began;
    unsigned length;
} course;

/* Advice, and relaxed: a torn entry is only a bad guess. */
static struct cost {
    _Atomic uint64_t likeness, uses;
    _Atomic instant time;
} costs[COSTS];

static _Atomic unsigned course_count; /* relaxed */

static struct cost *entry_for(uint64_t likeness) {
    return &costs[(likeness >> 32) % COSTS];
}

instant cost_of(uint64_t likeness) {
    struct cost *entry = entry_for(likeness);
    return likeness && READ(entry->likeness) == likeness ? READ(entry->time) : NEVER;
}

void cost_record(uint64_t likeness, instant took) {
    WRITE(entry_for(likeness)->time, MAX(took, MICROSECOND));
    WRITE(entry_for(likeness)->likeness, likeness);
}

/* From here on, the static functions are called under the card's lock, in the context. */

static cu_event take_event(context *context, bool timed) {
    cu_event event = NULL;
    if (context->spare_counts[timed])
        return context->spare_events[timed][--context->spare_counts[timed]];
    return api.cuEventCreate(&event, timed ? 0 : CUDA_UNTIMED) ? NULL : event;
}

static void return_event(context *context, cu_event event, bool timed) {
    if (event && context->spare_counts[timed] < SPARE_EVENTS)
        context->spare_events[timed][context->spare_counts[timed]++] = event;
    else if (event)
        api.cuEventDestroy_v2(event);
}

static uint64_t thread_of(cu_stream stream) {
    return (uintptr_t)stream == CUDA_THREAD_STREAM ? carpool_private_thread()->id : 0;
}

static course *find_course(const submission *submission) {
    uint64_t thread = thread_of(submission->stream);
    course *each = LIST_FIRST(&submission->context->card->courses);
    while (each && (each->context != submission->context || each->stream != submission->stream ||
                    each->thread != thread))
        each = LIST_NEXT(each, link);
    return each;
}

static void course_free(course *course) {
    for (flight *first; (first = STAILQ_FIRST(&course->flights)); free(first)) {
        kernel_count_whole(course->context->card, &first->note, cost_of(first->likeness));
        STAILQ_REMOVE_HEAD(&course->flights, link);
    }
    LIST_REMOVE(course, link);
    free(course);
    atomic_fetch_sub_explicit(&course_count, 1, memory_order_relaxed);
}

/* Gives false if the course has gone. An event that gives an error will never happen. */
static bool land(course *course) {
    for (flight *first; (first = STAILQ_FIRST(&course->flights)); free(first)) {
        float milliseconds = 0;
        if (api.cuEventQuery(first->end) == CUDA_NOT_READY)
            return true;
        instant took = cost_of(first->likeness);
        if (first->start && api.cuEventElapsedTime_v2(&milliseconds, first->start, first->end) == 0)
            cost_record(first->likeness, took = (instant)(milliseconds * 1e6));
        kernel_count_whole(course->context->card, &first->note, took);
        return_event(course->context, first->start, true);
        return_event(course->context, first->end, first->start);
        course->load -= MIN(first->expected, course->load);
        course->first_began = clock_now();
        course->length--;
        STAILQ_REMOVE_HEAD(&course->flights, link);
    }
    course_free(course);
    return false;
}

static void report(card *card) {
    client_report(card->client, !LIST_EMPTY(&card->courses), card->held);
}

static instant next_poll(const card *card) {
    return clock_now() + (client_is_unopposed(card->client) ? POLL_ALONE : POLL_WITH_RIVALS);
}

static cu_capture_mode lock_and_enter(context *context) {
    pthread_mutex_lock(&context->card->lock);
    return context_enter(context);
}

static void leave_and_unlock(context *context, cu_capture_mode mode) {
    context_leave(mode);
    report(context->card);
    pthread_mutex_unlock(&context->card->lock);
}

/* A job that others only wait for needs the times only of its kernels, for 'carpool ps'. One that
 * can be held must not hide a long launch behind a guess. */
static bool is_worth_timing(const submission *submission) {
    const launch_note *note = &submission->note;
    const scheduler_client *client = submission->context->card->client;
    if (!submission->likeness ||
        (!note->kernel && client_mode(client) == SEAT_WATCHED && !client_is_unopposed(client)))
        return false;
    instant cost = cost_of(submission->likeness);
    if (cost == NEVER || (note->kernel && note->is_rivalled && cost >= SHORT))
        return true;
    _Atomic uint64_t *uses = &entry_for(submission->likeness)->uses;
    return atomic_fetch_add_explicit(uses, 1, memory_order_relaxed) % TIMED_ONE_IN == 0;
}

void flight_prepare(submission *submission) {
    context *context = submission->context;
    submission->start = NULL;
    if (!is_worth_timing(submission))
        return;
    cu_capture_mode mode = lock_and_enter(context);
    if ((submission->start = take_event(context, true)))
        api.cuEventRecord(submission->start, submission->stream);
    leave_and_unlock(context, mode);
}

static course *course_create(const submission *submission) {
    card *card = submission->context->card;
    course *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return NULL;
    *fresh = (course){.context = submission->context,
                      .stream = submission->stream,
                      .thread = thread_of(submission->stream),
                      .first_began = clock_now()};
    STAILQ_INIT(&fresh->flights);
    if (LIST_EMPTY(&card->courses))
        client_remind(card->client, next_poll(card));
    LIST_INSERT_HEAD(&card->courses, fresh, link);
    atomic_fetch_add_explicit(&course_count, 1, memory_order_relaxed);
    return fresh;
}

/* Unless the job can be held, only the end of a stream's work matters, so one event is moved on. */
void flight_add(submission *submission, instant expected, const launch_note *note) {
    context *context = submission->context;
    cu_capture_mode mode = lock_and_enter(context);
    course *course = find_course(submission) ?: course_create(submission);
    flight *last = course && !STAILQ_EMPTY(&course->flights) ? course->last : NULL;
    if (!last || last->start || submission->start ||
        client_mode(context->card->client) == SEAT_GATED) {
        last = course ? malloc(sizeof *last) : NULL;
        if (last) {
            *last = (flight){.start = submission->start,
                             .end = take_event(context, submission->start),
                             .likeness = submission->likeness};
            STAILQ_INSERT_TAIL(&course->flights, course->last = last, link);
            course->length++;
            last->note = note ? *note : last->note;
            note = NULL;
        }
    }
    if (last) {
        last->expected += expected;
        course->load += expected;
        api.cuEventRecord(last->end, submission->stream);
    }
    if (note) /* it has no flight of its own */
        kernel_count_whole(context->card, note, cost_of(submission->likeness));
    WRITE(context->card->recorded_at, clock_now());
    leave_and_unlock(context, mode);
}

instant flights_remaining(const submission *submission) {
    cu_capture_mode mode = lock_and_enter(submission->context);
    course *course = find_course(submission);
    instant remaining = 0;
    if (course && land(course)) {
        const flight *first = STAILQ_FIRST(&course->flights);
        instant done = cost_of(first->likeness) == NEVER ? 0 : clock_now() - course->first_began;
        bool is_late = done > 2 * first->expected + WINDOW;
        remaining = MAX(course->load - MIN(done, first->expected),
                        is_late || course->length >= LONGEST_COURSE ? WINDOW : 1);
        if (is_late)
            cost_record(first->likeness, done);
    }
    leave_and_unlock(submission->context, mode);
    return remaining;
}

void flights_count_held(card *card, int change) {
    pthread_mutex_lock(&card->lock);
    card->held += change;
    report(card);
    pthread_mutex_unlock(&card->lock);
}

bool flights_exist(void) {
    return READ(course_count);
}

void flights_forget(context *context) {
    course *each = NULL, *following = NULL;
    LIST_FOREACH_SAFE(each, &context->card->courses, link, following)
        if (each->context == context)
            course_free(each);
    context->spare_counts[0] = context->spare_counts[1] = 0;
    report(context->card);
}

/* The lock's holder may be blocked in the driver, and this thread must go on beating. */
instant flights_tend(card *card) {
    instant again = clock_now() + POLL_WITH_RIVALS;
    if (pthread_mutex_trylock(&card->lock) == 0) {
        course *each = NULL, *following = NULL;
        LIST_FOREACH_SAFE(each, &card->courses, link, following) {
            cu_capture_mode mode = context_enter(each->context);
            land(each);
            context_leave(mode);
        }
        report(card);
        again = LIST_EMPTY(&card->courses) ? NEVER : next_poll(card);
        pthread_mutex_unlock(&card->lock);
    }
    return again;
}
