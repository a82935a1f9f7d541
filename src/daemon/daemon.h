/* The daemon: it decides, but never carries data and never waits for a client. */
#pragma once

#include "device/device.h"

typedef struct daemon_options {
    uint64_t pool[MAX_DEVICES]; /* by device_at() index */
    bool pool_given[MAX_DEVICES];
    double idle_exit; /* seconds of holding nothing after which to exit; negative: never */
    bool yield;       /* if another daemon has the socket, succeed instead of failing */
    void (*ready)(const char *socket_path);
} daemon_options;

/* Serves until it is stopped, signalled or idle. */
int daemon_run(const daemon_options *options);
