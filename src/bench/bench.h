/* The harness of 'carpool bench'. Contenders take turns within each round, so that a change in the
 * machine's speed falls on all of them; the median counts; and every run is verified. */
#pragma once

#include "base/error.h"
#include "base/util.h"
#include "device/device.h"
#include "output/rows.h"

#include <sys/types.h>

#define MAX_CONTENDERS 4

/* As 'carpool bench --help' describes them. */
typedef struct arguments {
    char **suites;
    int suite_count;
    bool json, quick;
    const char *device, *models[2];
    int model_count;
} arguments;

typedef struct contender {
    const char *name;
    int (*run)(void *context);
    int (*prepare)(void *context); /* after the trial's; not timed; may be NULL */
} contender;

typedef struct trial {
    const char *work;
    uint64_t bytes;   /* for a rate; 0 if there is none */
    unsigned repeats; /* how often one run does the work; 0 means once */
    unsigned rounds;
    pid_t helper;   /* if not 0, its processor time counts too */
    bool elsewhere; /* other processes do the work, so only the time is known */
    void *context;
    int (*prepare)(void *context);        /* not timed; may be NULL */
    int (*verify)(void *context);         /* not timed */
    contender contenders[MAX_CONTENDERS]; /* Carpool, and then what it is compared with */
} trial;

/* Has each trial take one round. */
void trials_hurry(void);
int trial_run(const trial *trial, json_t *rows);

/* The rows of a work are adjacent, and the first is Carpool's. */
int limits_print(const json_t *rows);

/* Words that differ from place to place. `first` is the index of the first. */
void pattern_fill(void *address, uint64_t size, uint64_t first);
bool pattern_holds(const void *address, uint64_t size, uint64_t first);

/* A segment's name that no other process uses. */
const char *bench_name(void);

/* Ordinary memory: the first untouched, with this madvise(); the second with every page touched. */
int ordinary_reserve(uint64_t size, int advice, void **address);
int ordinary_map(uint64_t size, char **address);

/* Zeroed memory, straight from a device's driver. Close it even after a failure. */
typedef struct bare_memory {
    const device *device;
    extent_handle extent;
    void *address;
    uint64_t size;
    bool mapped;
} bare_memory;

int bare_memory_open(bare_memory *memory, const device *device, uint64_t size);
void bare_memory_close(bare_memory *memory);

/* Opens and closes such memory, that many times. */
int bare_memory_repeat(const device *device, uint64_t size, unsigned repeats);

/* Gives whether a word of each host page was zero, and leaves it dirty. */
bool pages_touch(void *address, uint64_t size);

/* Lowers a size to half of what the device's pool and the host's have free, so that a small pool
 * gets a smaller trial. */
int bench_fit(const device *device, uint64_t *size);

/* The pattern, in the page cache. Close its fd even after a failure. */
typedef struct test_file {
    int fd;
    char path[32];
} test_file;

int test_file_open(test_file *file, uint64_t size);
int pattern_write(int fd, uint64_t size);

int load_onto_card(const device *device, json_t *rows);

typedef int suite(const arguments *arguments, json_t *rows);
suite suite_blocks, suite_small, suite_tcp, suite_latency, suite_attach, suite_load;
suite suite_alloc, suite_elastic, suite_sleep, suite_scale, suite_switch, suite_kernels;
