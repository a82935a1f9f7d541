/* A stdio stream that collects bytes in memory. Unlike open_memstream(), it never hides that an
 * allocation has failed. */
#pragma once

#include <stdbool.h>
#include <stdio.h>

/* It must not move while it is open. */
typedef struct printout {
    FILE *out;
    char *bytes;
    size_t size, capacity;
    bool failed;
} printout;

/* NULL, with no message, if memory is short. */
FILE *printout_open(printout *printout);

/* Closes it, also after a failed open. Gives printout->size bytes and a terminator, for the caller
 * to free; or NULL if anything was lost, or they are not `wanted`. */
char *printout_finish(printout *printout, bool wanted);
