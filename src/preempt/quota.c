/* A lane's memory. The daemon is asked only under a quota. While it does not answer, this process
 * goes on from what it last heard. */
#include "preempt/lane_state.h"

#define ATTEMPTS 3 /* two processes that charge at once may each see the other's bytes */

/* Gives whether a quota applies. */
static bool add(lane *lane, int64_t bytes) {
    pthread_mutex_lock(&lane->lock);
    lane->allocated += (uint64_t)bytes;
    lane_publish(lane);
    bool has_quota = atomic_load_explicit(&lane->seat->has_quota, memory_order_seq_cst);
    pthread_mutex_unlock(&lane->lock);
    return has_quota;
}

allowance lane_allowance(lane *lane, bool even_without_quota) {
    allowance result = {UINT64_MAX, INT64_MAX, 0};
    if (!even_without_quota && !READ(lane->seat->has_quota))
        return result;
    pthread_mutex_lock(&lane->lock);
    uint64_t before = lane->allocated;
    bool seated = lane->board;
    pthread_mutex_unlock(&lane->lock);
    bool heard = seated && carpool_private_measure(lane->uuid, lane->device_size, &result) == 0;
    pthread_mutex_lock(&lane->lock);
    if (heard) {
        lane->allowance = result;
        lane->allocated_before = before;
    } else if ((result = lane->allowance).limit != UINT64_MAX) {
        result.left -= (int64_t)(lane->allocated - lane->allocated_before);
    }
    pthread_mutex_unlock(&lane->lock);
    return result;
}

bool lane_charge(lane *lane, uint64_t bytes) {
    for (int attempt = 0; attempt < ATTEMPTS && bytes < (uint64_t)1 << 56; attempt++) {
        if (!add(lane, (int64_t)bytes) || lane_allowance(lane, true).left >= 0)
            return true;
        add(lane, -(int64_t)bytes);
        wait_for_fd(-1, 0, clock_now() + clock_now() % (200 * MICROSECOND));
        if (lane_allowance(lane, true).left < (int64_t)bytes)
            break;
    }
    return false;
}

void lane_refund(lane *lane, uint64_t bytes) {
    add(lane, -(int64_t)bytes);
}

allowance allowance_without_lane(const char *uuid, uint64_t device_size) {
    static _Atomic instant silent_until; /* relaxed */
    allowance result = {UINT64_MAX, INT64_MAX, 0};
    if (clock_now() >= READ(silent_until) &&
        carpool_private_measure(uuid, device_size, &result) == -ETIMEDOUT)
        WRITE(silent_until, clock_now() + 10 * SECOND);
    return result;
}
