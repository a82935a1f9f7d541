/* A bar on standard error, if that is a terminal and the work is slow. */
#pragma once

#include "base/wait.h"

typedef struct progress {
    uint64_t total;
    _Atomic uint64_t done; /* relaxed: it is only shown */
    bool shown;
    instant began, drawn;
} progress;

void progress_begin(progress *bar, uint64_t total, bool wanted);

/* Any thread may add; one draws. The context begins with a progress. */
void progress_add(progress *bar, uint64_t bytes);
void progress_draw(void *context);

void progress_end(const progress *bar);
