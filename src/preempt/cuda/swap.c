/* --swap: the program's allocations are one group, whose turn is open around every call that needs
 * the memory and for as long as work is in flight. The turn ends when the program has been idle for
 * a moment, when it is wanted, and now and then besides, since an older daemon never says so.
 *
 * A rank that has ended its turn may owe the kernel of another its part. The daemon then lets it
 * back in, still wanted, so it gives one command at a time until that other's turn can end too. */
#include "base/text.h"
#include "preempt/cuda/flights.h"

#include <stdlib.h>
#include <string.h>

#define LONGEST_TURN (2 * SECOND)
#define IDLE (100 * MILLISECOND)
#define TIME_TO_DRAIN (100 * MILLISECOND) /* that one call may be held for, to end a turn */
#define LEAST_TIME_TO_GIVE_WAY SECOND /* the same if it is wanted; it doubles each time in vain */
#define MOST_TIME_TO_GIVE_WAY (8 * SECOND)
#define TIME_FOR_OTHER_RANKS (3 * MILLISECOND) /* to see that their work has ended */
#define TIME_WITHOUT_DAEMON (10 * SECOND)      /* before it is asked again */
#define FIRST_TIMEOUT 2.0
#define TIMEOUT 60.0
#define ALLOCATION_ATTEMPTS 3

/* The program may have loaded an older libcarpool, which lacks it and time slices. */
#pragma weak carpool_turn_wanted

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static carpool_group *group;
static carpool_turn *turn;
static bool kept_awake; /* in place of a turn */
static instant ends_at, gave_way_at;
static instant time_to_give_way = LEAST_TIME_TO_GIVE_WAY, gives_way_from;

/* They rise only under the lock or for a user, and fall with release, so that what a call did is
 * seen. */
static _Atomic unsigned users, captures;
static _Atomic instant used_at; /* relaxed */

bool swap_is_on(void) {
    return run_settings()->swap;
}

static bool is_unused(void) {
    return !atomic_load_explicit(&users, memory_order_acquire) &&
           !atomic_load_explicit(&captures, memory_order_acquire) && !flights_exist();
}

static bool is_wanted(void) {
    return turn && carpool_turn_wanted && carpool_turn_wanted(turn);
}

static void end_turn(void) {
    gave_way_at = is_wanted() ? clock_now() : 0;
    time_to_give_way = LEAST_TIME_TO_GIVE_WAY;
    carpool_turn_close(turn);
    if (kept_awake)
        carpool_private_keep_awake(group, false);
    turn = NULL;
    kept_awake = false;
}

/* Memory that is awake is used without a daemon. For memory that is asleep it waits, for a program
 * that was not written to hear of this would only fail. */
static int begin_turn(void) {
    int status = group ? 0 : carpool_group_create("program", NULL, &group);
    carpool_turn_options options = {sizeof options, .time_slice = (double)LONGEST_TURN / SECOND};
    instant limit = deadline_after(TIMEOUT);
    if (gave_way_at)
        wait_for_fd(-1, 0, gave_way_at + TIME_FOR_OTHER_RANKS);
    for (double timeout = FIRST_TIMEOUT; group; timeout = TIMEOUT) {
        status = carpool_private_turn_begin(group, timeout, carpool_turn_wanted ? &options : NULL,
                                            &(turn_origin){0}, &turn);
        kept_awake = status < 0 && carpool_private_keep_awake(group, true);
        ends_at = clock_now() + (kept_awake ? TIME_WITHOUT_DAEMON : LONGEST_TURN);
        if (status == 0 || kept_awake)
            return 0;
        if (status != -ETIMEDOUT && clock_now() >= limit)
            break;
        wait_for_fd(-1, 0, clock_now() + IDLE);
    }
    return status;
}

static void end_turn_if_it_drains(void) {
    bool gives_way = is_wanted();
    instant limit = clock_now() + (gives_way ? time_to_give_way : TIME_TO_DRAIN);
    for (unsigned round = 0; !READ(captures) && !is_unused() && clock_now() < limit;)
        pause_briefly(&round);
    if (is_unused()) {
        end_turn();
        return;
    }
    ends_at = gives_way_from = clock_now() + (gives_way ? time_to_give_way : LONGEST_TURN / 4);
    if (gives_way && !READ(captures))
        time_to_give_way = MIN(2 * time_to_give_way, MOST_TIME_TO_GIVE_WAY);
}

static cu_result enter(bool anew) {
    pthread_mutex_lock(&lock);
    if ((turn || kept_awake) && (anew || clock_now() >= (is_wanted() ? gives_way_from : ends_at)))
        end_turn_if_it_drains();
    int status = turn || kept_awake ? 0 : begin_turn();
    atomic_fetch_add_explicit(&users, status == 0, memory_order_relaxed);
    pthread_mutex_unlock(&lock);
    return status < 0 ? CUDA_NO_MEMORY : 0;
}

cu_result swap_enter(void) {
    return swap_is_on() ? enter(false) : 0;
}

void swap_leave(void) {
    if (!swap_is_on())
        return;
    WRITE(used_at, clock_now());
    atomic_fetch_sub_explicit(&users, 1, memory_order_release);
}

/* The client's heartbeat comes often enough to look again. */
instant swap_tend(void) {
    if (!swap_is_on() || pthread_mutex_trylock(&lock))
        return NEVER;
    instant now = clock_now();
    if (is_unused() && (is_wanted() || now >= (kept_awake ? ends_at : READ(used_at) + IDLE)))
        end_turn();
    pthread_mutex_unlock(&lock);
    return NEVER;
}

/* Two programs in their turns may each need the other's memory. The one that is refused gives way.
 */
int swap_allocate(const card *card, uint64_t size, carpool_buffer **buffer) {
    char device[DEVICE_NAME_CAPACITY];
    text_format(device, sizeof device, "cuda:%d", ordinal_of(card->handle));
    int status = -ENOMEM;
    for (int attempt = 0; attempt < ALLOCATION_ATTEMPTS && status == -ENOMEM && enter(attempt) == 0;
         attempt++) {
        carpool_buffer_options options = {
            .struct_size = sizeof options, .device = device, .timeout = TIMEOUT, .group = group};
        status = turn ? carpool_private_buffer_alloc(size, &options, true, buffer) : -ENOTCONN;
        swap_leave();
    }
    return status == -ETIMEDOUT ? -ENOMEM : status;
}

/* It gives the device no work to gate, but needs the memory to be there: on a stream, until that
 * has got so far. */
cu_result handle_touch(const intercepted *call) {
    submission submission = {.stream = stream_of(call)};
    if (!swap_is_on() || !(submission.context = context_of(submission.stream)))
        return pass_on(call);
    cu_result result = swap_enter();
    if (result)
        return result;
    result = pass_on(call);
    if (result == 0 && call->hook->stream >= 0 && !is_capturing(submission.stream))
        flight_add(&submission, 0, NULL);
    swap_leave();
    return result;
}

/* Going to sleep waits for the device, which would end a capture. */
cu_result handle_begin_capture(const intercepted *call) {
    cu_result result = swap_enter();
    if (result)
        return result;
    result = pass_on(call);
    atomic_fetch_add_explicit(&captures, result == 0, memory_order_relaxed);
    swap_leave();
    return result;
}

cu_result handle_end_capture(const intercepted *call) {
    bool was_capturing = is_capturing(stream_of(call));
    cu_result result = pass_on(call);
    if (was_capturing && !is_capturing(stream_of(call)) && READ(captures))
        atomic_fetch_sub_explicit(&captures, 1, memory_order_release);
    return result;
}

/* Pool memory has no handle for cuIpcGetMemHandle(), which NCCL needs if it is kept from mapping
 * its own buffers. It then goes through the host instead. */
cu_result handle_can_reach(const intercepted *call) {
    const char *maps = getenv("NCCL_CUMEM_ENABLE");
    cu_result result = pass_on(call);
    if (result == 0 && swap_is_on() && maps && strcmp(maps, "0") == 0)
        *ARGUMENT(call, 0, int) = 0;
    return result;
}
