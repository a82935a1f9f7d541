/* What the sweep shares with the library that it preloads, in the file $CARPOOL_TEST_FAULT. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Sequentially consistent throughout. */
typedef struct fault {
    _Atomic int32_t pid, parent; /* the victim is that process, or a child of the other */
    _Atomic bool kills;          /* before the call; otherwise the call fails */
    _Atomic int64_t countdown;   /* the call that finds it at 1 is struck */
    char struck[32];             /* that call's name */
} fault;
