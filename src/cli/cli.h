/* What the subcommands share. Each gives 0 or a failure, which main() prints. */
#pragma once

#include "base/error.h"
#include "daemon/daemon.h"
#include "output/rows.h"
#include "protocol/job_settings.h"

#define MAX_REPEATS MAX_DEVICES

typedef struct repeated {
    const char *values[MAX_REPEATS];
    int count;
} repeated;

/* Every option of every subcommand. The table in main.c says which takes which. */
typedef struct arguments {
    char **line;  /* the whole command line */
    char **words; /* what is not an option */
    int word_count;
    bool json, all, replace, force, detach, reserve, quick, swap, kernels, encrypt;
    const char *device, *mode, *idle_exit, *priority, *timeout, *listen;
    const char *name, *share, *max_share, *preempt, *metrics;
    repeated pools, quotas, memories, models, sockets;
} arguments;

int command_serve(const arguments *arguments);
int command_devices(const arguments *arguments);
int command_ls(const arguments *arguments);
int command_ps(const arguments *arguments);
int command_ps_kernels(const arguments *arguments);
int command_top(const arguments *arguments);
int command_doctor(const arguments *arguments);
int command_load(const arguments *arguments);
int command_rm(const arguments *arguments);
int command_export(const arguments *arguments);
int command_pull(const arguments *arguments);
int command_bench(const arguments *arguments);
int command_daemon(const arguments *arguments);
int command_restart(const arguments *arguments);
int command_stop(const arguments *arguments);
int command_run(const arguments *arguments);
int command_set(const arguments *arguments);
int command_sleep(const arguments *arguments);
int command_wake(const arguments *arguments);

int parse_seconds(const char *text, double *seconds);
int parse_mode(const char *text, uint32_t *mode);
/* Reads the options of run and set. */
int parse_job_settings(const arguments *arguments, job_settings *settings);
/* Reads [USER@][DEVICE=]SIZE, where the size may be "none". */
int parse_rule(const char *text, bool with_user, size_rule *rule);

/* Reads the value of --socket. */
int parse_listener(const char *text, listener_rule *rule);

/* Its name, place, size and version, with no end of line. */
void print_segment(const carpool_segment *segment);

/* Prints the thread's error. */
void complain(void);
