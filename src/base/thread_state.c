/* The one part of this floor that only libcarpool contains. */
#include "base/private.h"

static _Thread_local thread_state state;

thread_state *carpool_private_thread(void) {
    return &state;
}

const char *carpool_error(void) {
    return state.error;
}

const char *carpool_version(void) {
    return CARPOOL_VERSION;
}
