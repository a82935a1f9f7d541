/* The one part of this floor that only libcarpool contains. */
#include "base/private.h"

#include <stdatomic.h>

static _Thread_local thread_state state;

thread_state *carpool_private_thread(void) {
    static _Atomic uint64_t last_id; /* relaxed: it only has to differ */
    if (!state.id)
        state.id = atomic_fetch_add_explicit(&last_id, 1, memory_order_relaxed) + 1;
    return &state;
}

const char *carpool_error(void) {
    return state.error;
}

const char *carpool_version(void) {
    return CARPOOL_VERSION;
}
