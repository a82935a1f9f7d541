#include "daemon/metrics.h"

#include "base/error.h"

int metrics_start(state *state, struct event_base *base, metrics **started) {
    (void)base;
    *started = NULL;
    return state->options->metrics ? fail(ENOTSUP, "not written yet") : 0;
}

void metrics_stop(metrics *metrics) {
    (void)metrics;
}
