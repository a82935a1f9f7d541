/* The harness of 'carpool bench'. Contenders take turns within each round, so that a change in the
 * machine's speed falls on all of them; the median counts; and every run is verified. */
#pragma once

#include "base/util.h"
#include "cli/cli.h"

#include <sys/types.h>

#define MAX_CONTENDERS 4

typedef struct contender {
    const char *name;
    int (*run)(void *context);
} contender;

typedef struct trial {
    const char *work;
    uint64_t bytes;   /* for a rate; 0 if there is none */
    unsigned repeats; /* how often one run does the work; 0 means once */
    unsigned rounds;
    pid_t helper; /* if not 0, its processor time counts too */
    void *context;
    int (*prepare)(void *context);        /* not timed; may be NULL */
    int (*verify)(void *context);         /* not timed */
    contender contenders[MAX_CONTENDERS]; /* Carpool, and then what it is compared with */
} trial;

int trial_run(const trial *trial, json_t *rows);

/* Words that differ from place to place. `first` is the index of the first. */
void pattern_fill(void *address, uint64_t size, uint64_t first);
bool pattern_holds(const void *address, uint64_t size, uint64_t first);

/* A segment's name that no other process uses. */
const char *bench_name(void);

/* Ordinary memory, with every page touched. */
int ordinary_map(uint64_t size, char **address);

int suite_blocks(json_t *rows);
int suite_small(json_t *rows);
int suite_attach(json_t *rows);
int suite_load(json_t *rows);
