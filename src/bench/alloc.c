/* The suite "alloc". */
#include "bench/bench.h"
#include "device/host.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define LARGE (64 * MIB)
#define LARGE_REPEATS 8
#define SMALL 1024
#define SMALL_REPEATS 20000

typedef struct job {
    const device *device;
    carpool_buffer_options options;
    uint64_t size;
    unsigned repeats;
    bool all_zero;
    char *scratch; /* on the host, of LARGE bytes */
} job;

/* A card's memory is checked by verify() alone. */
static void touch(job *job, void *address) {
    job->all_zero &= !device_on_host(job->device) || pages_touch(address, job->size);
}

static int by_carpool(void *context) {
    job *job = context;
    for (unsigned i = 0; i < job->repeats; i++) {
        carpool_buffer *buffer = NULL;
        int status = carpool_buffer_alloc(job->size, &job->options, &buffer);
        if (status < 0)
            return status;
        touch(job, carpool_buffer_address(buffer));
        carpool_buffer_close(buffer);
    }
    return 0;
}

static int by_mmap(job *job, int advice) {
    for (unsigned i = 0; i < job->repeats; i++) {
        void *address = NULL;
        int status = ordinary_reserve(job->size, advice, &address);
        if (status != 0)
            return status;
        touch(job, address);
        munmap(address, job->size);
    }
    return 0;
}

static int in_ordinary_pages(void *job) {
    return by_mmap(job, MADV_NOHUGEPAGE);
}

static int in_huge_pages(void *job) {
    return by_mmap(job, MADV_HUGEPAGE);
}

static int by_calloc(void *context) {
    job *job = context;
    for (unsigned i = 0; i < job->repeats; i++) {
        void *address = calloc(1, job->size);
        if (!address)
            return fail_no_memory();
        touch(job, address);
        free(address);
    }
    return 0;
}

static int by_driver(void *context) {
    const job *job = context;
    return bare_memory_repeat(job->device, job->size, job->repeats);
}

/* Every byte must be zero, although the last user left none so. */
static int verify(void *context) {
    job *job = context;
    const char *name = job->device->name;
    carpool_buffer *buffer = NULL;
    int status = carpool_buffer_alloc(job->size, &job->options, &buffer);
    if (status == 0)
        status = carpool_memory_copy(name, job->scratch, carpool_buffer_address(buffer), job->size);
    job->all_zero &= !*job->scratch && memcmp(job->scratch, job->scratch + 1, job->size - 1) == 0;
    memset(job->scratch, 0xff, job->size);
    if (status == 0)
        status = carpool_memory_copy(name, carpool_buffer_address(buffer), job->scratch, job->size);
    carpool_buffer_close(buffer);
    return status == 0 && !job->all_zero ? fail(EIO, "new memory is not zero") : status;
}

static int run(job *job, trial *trial, uint64_t size, unsigned repeats, json_t *rows) {
    job->size = size;
    job->repeats = trial->repeats = repeats;
    trial->rounds = 9;
    trial->context = job;
    trial->prepare = trial->verify = verify;
    return trial_run(trial, rows);
}

int suite_alloc(const arguments *arguments, json_t *rows) {
    job job = {.options = {sizeof job.options, .device = arguments->device}, .all_zero = true};
    trial large = {.work = "allocate, touch and free 64 MiB",
                   .contenders = {{"carpool", by_carpool, NULL},
                                  {"mmap", in_ordinary_pages, NULL},
                                  {"mmap, huge pages", in_huge_pages, NULL}}};
    trial small = {.work = "allocate and free 1 KiB",
                   .contenders = {{"carpool", by_carpool, NULL}, {"calloc", by_calloc, NULL}}};
    int status = device_find(arguments->device, &job.device);
    if (status == 0)
        status = ordinary_map(LARGE, &job.scratch);
    if (status != 0)
        return status;
    if (!device_on_host(job.device)) {
        large.work = "allocate, zero and free 64 MiB";
        large.contenders[1] = (contender){"the driver's calls", by_driver, NULL};
        large.contenders[2] = small.contenders[1] = (contender){0};
    }
    status = run(&job, &large, LARGE, LARGE_REPEATS, rows);
    if (status == 0)
        status = run(&job, &small, SMALL, SMALL_REPEATS, rows);
    munmap(job.scratch, LARGE);
    return status;
}
