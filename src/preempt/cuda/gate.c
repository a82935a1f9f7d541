/* Holding the calls that give the device work: while the client is closed, and while the stream has
 * enough in flight. Stream waits are not used, because the driver cannot see the order they make.
 */
#include "preempt/cuda/guard.h"

#include <sched.h>

void pause_briefly(unsigned *round) {
    if (++*round < 64)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = 20 * MICROSECOND}, NULL);
}

bool gate_await_room(const submission *submission, instant room, instant *limit) {
    scheduler_client *client = submission->context->card->client;
    for (unsigned round = 0; client_mode(client) == SEAT_GATED && client_is_open(client);
         pause_briefly(&round)) {
        instant remaining = flights_remaining(submission);
        if (remaining < room)
            return true;
        *limit = *limit ? *limit : clock_now() + 2 * remaining + GATE_TIMEOUT;
        if (clock_now() >= *limit)
            break;
    }
    return false;
}

/* A job that waits for its memory is not busy, and one that is held does not keep its turn. Either
 * would let it stand in the way of the job that it waits for. */
cu_result gate_enter(const submission *submission) {
    card *card = submission->context->card;
    for (instant limit = 0;;) {
        cu_result result = swap_enter();
        if (result)
            return result;
        client_begin_call(card->client);
        gate_await_room(submission, WINDOW, &limit);
        if (client_is_open(card->client))
            return 0;
        flights_count_held(card, 1);
        gate_leave(submission);
        while (!client_is_open(card->client))
            client_await_change(card->client, false, NEVER);
        flights_count_held(card, -1);
    }
}

void gate_leave(const submission *submission) {
    client_end_call(submission->context->card->client);
    swap_leave();
}

static cu_result pass_in_order(const intercepted *call, card *card) {
    if (run_settings()->level != LEVEL_GUARD)
        return pass_on(call);
    pthread_rwlock_rdlock(&card->order);
    cu_result result = pass_on(call);
    pthread_rwlock_unlock(&card->order);
    return result;
}

cu_result gate_submit(const intercepted *call, submission *submission) {
    instant cost = cost_of(submission->likeness);
    submission->note.is_rivalled = client_mode(submission->context->card->client) == SEAT_GATED;
    flight_prepare(submission);
    cu_result result = pass_in_order(call, submission->context->card);
    submission->likeness = result ? 0 : submission->likeness;
    if (result == 0 || submission->start)
        flight_add(submission, cost == NEVER ? WINDOW : cost, result ? NULL : &submission->note);
    gate_leave(submission);
    return result;
}

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15;
    return (hash ^ hash >> 29) * 0xbf58476d1ce4e5b9 | 1;
}

/* A stream that is being captured runs nothing: its graph's launch is the command. */
static cu_result give(const intercepted *call, cu_stream stream, uint64_t likeness,
                      launch_note note, const kernel_launch *launch) {
    submission submission = {context_of(stream), stream, likeness, NULL, note};
    if (!submission.context)
        return pass_on(call);
    card *card = submission.context->card;
    const twin *twin = launch ? guard_find_twin(card, launch, &submission.note.obstacle) : NULL;
    if (is_capturing(stream))
        return pass_on(call);
    bool passes = !swap_is_on() && client_is_unopposed(card->client) && cost_of(likeness) < SHORT &&
                  clock_now() - READ(card->recorded_at) < WINDOW;
    cu_result result = passes ? 0 : gate_enter(&submission);
    if (result)
        return result;
    if (launch && launch->is_joint)
        client_count_joint(card->client);
    if (passes) {
        if ((result = pass_in_order(call, card)) == 0)
            kernel_count_whole(card, &note, cost_of(likeness));
        return result;
    }
    if (twin && client_mode(card->client) == SEAT_GATED && cost_of(likeness) > WINDOW)
        return guard_launch(call, launch, twin, &submission);
    return gate_submit(call, &submission);
}

/* Sizes count as alike within a power of two. */
cu_result handle_work(const intercepted *call) {
    uint64_t size = call->hook->size < 0 ? 0 : call->words[call->hook->size];
    return give(call, stream_of(call),
                size ? mix((uint64_t)call->id * 64, (uint64_t)__builtin_clzll(size)) : 0,
                (launch_note){0}, NULL);
}

cu_result handle_launch_graph(const intercepted *call) {
    context *context = context_of(stream_of(call));
    if (context)
        client_fall_back(context->card->client, LEVEL_GATE, "a graph's launch is one command");
    launch_note note = {kernel_for_graphs(), .obstacle = "is a graph, whose launch is one command"};
    return pools_admit_graph(call)
               ?: give(call, stream_of(call), mix(0, call->words[0]), note, NULL);
}

static cu_result give_launch(const intercepted *call, const kernel_launch *launch) {
    const unsigned *grid = launch->shape.grid;
    uint64_t likeness =
        mix(mix(0, (uintptr_t)launch->function), (uint64_t)grid[0] * grid[1] * grid[2]);
    return give(call, stream_named(call, launch->shape.stream), likeness,
                (launch_note){.kernel = kernel_of(launch->function)}, launch);
}

static kernel_launch read_launch(const intercepted *call) {
    const word *w = call->words;
    return (kernel_launch){.function = ARGUMENT(call, 0, void),
                           .shape = {.grid = {w[1], w[2], w[3]},
                                     .block = {w[4], w[5], w[6]},
                                     .stream = ARGUMENT(call, 8, void)},
                           .function_at = 0,
                           .parameters_at = 9};
}

cu_result handle_launch(const intercepted *call) {
    kernel_launch launch = read_launch(call);
    return give_launch(call, &launch);
}

cu_result handle_launch_cooperative(const intercepted *call) {
    kernel_launch launch = read_launch(call);
    launch.must_be_whole = launch.is_joint = true;
    return give_launch(call, &launch);
}

cu_result handle_launch_configured(const intercepted *call) {
    const cu_launch *shape = ARGUMENT(call, 0, cu_launch);
    if (!shape)
        return pass_on(call);
    kernel_launch launch = {ARGUMENT(call, 1, void), *shape, 1, 2, false, false};
    for (unsigned i = 0; shape->attributes && i < shape->attribute_count; i++) {
        const cu_launch_attribute *each = &shape->attributes[i];
        if (each->id == CUDA_COOPERATIVE && !(int)each->value[0]) /* it is there, but off */
            continue;
        launch.must_be_whole |= each->id != CUDA_IGNORED && each->id != CUDA_PRIORITY;
        launch.is_joint |= each->id == CUDA_COOPERATIVE;
    }
    return give_launch(call, &launch);
}
