/* The daemon: it decides, but never carries data and never waits for a client. */
#pragma once

#include "daemon/ledger.h"

#define EVERY_USER ((uid_t)-1)

/* From --pool or --quota. */
typedef struct size_rule {
    char device[DEVICE_NAME_CAPACITY]; /* empty: each */
    uid_t user;
    quota size;
} size_rule;

typedef struct daemon_options {
    size_rule pools[MAX_DEVICES], quotas[MAX_DEVICES];
    size_t pool_count, quota_count;
    const char *metrics; /* the address for /metrics, or NULL */
    bool reserve;
    double idle_exit; /* seconds of holding nothing after which to exit; negative: never */
    bool yield;       /* if another daemon has the socket, succeed instead of failing */
    void (*ready)(const char *socket_path);
} daemon_options;

/* Serves until it is stopped, signalled or idle. */
int daemon_run(const daemon_options *options);
