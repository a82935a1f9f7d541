/* Finding the machine's accelerators. A child process does it, because loading drivers takes
 * seconds and memory. A device that has been found keeps its place among the findings for good. */
#pragma once

#include "base/wait.h"
#include "device/device.h"

#include <sys/types.h>

#define MAX_FINDINGS (MAX_DEVICES - 1)

/* A device, or a kind that has none. */
typedef struct finding {
    char name[DEVICE_NAME_CAPACITY];
    char uuid[DEVICE_NAME_CAPACITY]; /* for a kind, its name */
    char problem[DEVICE_PROBLEM_CAPACITY];
    uint64_t total, available, granularity;
    bool on_host;
} finding;

typedef struct survey {
    pid_t pid; /* 0 unless this daemon has started it */
    int fd;    /* readable when survey_read() has work */
    bool done;
    int done_pipe[2];
    finding *findings;
    size_t count;
    instant began_at, fresh_until; /* 0 if an earlier daemon made it */
} survey;

void survey_host(finding *host);

/* The first does nothing once there has been a survey, and neither does while one runs. */
int survey_start(survey *survey);
int survey_look_again(survey *survey);

/* Whether to look again. `lacks_one` says that a device was asked for which has no pool. */
bool survey_is_stale(const survey *survey, bool lacks_one);
void survey_read(survey *survey);

/* Fails with why a device of this name or uuid has no pool. */
int survey_explain(const survey *survey, const char *device);

void survey_clear(survey *survey);
