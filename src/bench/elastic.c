/* The suite "elastic": a page comes and goes, beside the same work without the pool. */
#include "bench/bench.h"
#include "device/host.h"

#include <sys/mman.h>

#define PAGES 8
#define SMALL_PAGE (64 * KIB)
#define BYTES_IN_A_RUN (128 * MIB)

typedef struct job {
    const device *device;
    carpool_buffer *buffer;
    uint64_t page_size;
    unsigned repeats;
    bool all_zero;
} job;

/* A card's memory is checked by verify() alone. */
static void touch(job *job, void *address) {
    job->all_zero &= !device_on_host(job->device) || pages_touch(address, job->page_size);
}

static int by_carpool(void *context) {
    job *job = context;
    char *start = carpool_buffer_address(job->buffer);
    int status = 0;
    for (unsigned i = 0; i < job->repeats && status == 0; i++) {
        carpool_range page = {i % PAGES * job->page_size, job->page_size};
        status = carpool_elastic_commit(job->buffer, &page, 1, NULL);
        if (status == 0)
            touch(job, start + page.offset);
        status = status ?: carpool_elastic_decommit(job->buffer, &page, 1, 1);
    }
    return status;
}

static int by_mmap(job *job, int advice) {
    for (unsigned i = 0; i < job->repeats; i++) {
        void *address = NULL;
        int status = ordinary_reserve(job->page_size, advice, &address);
        if (status != 0)
            return status;
        madvise(address, job->page_size, MADV_POPULATE_WRITE);
        touch(job, address);
        munmap(address, job->page_size);
    }
    return 0;
}

static int in_ordinary_pages(void *job) {
    return by_mmap(job, MADV_NOHUGEPAGE);
}

static int in_huge_pages(void *job) {
    return by_mmap(job, MADV_HUGEPAGE);
}

static int in_shared_pages(void *context) {
    job *job = context;
    for (unsigned i = 0; i < job->repeats; i++) {
        void *address = mmap(NULL, job->page_size, PROT_READ | PROT_WRITE,
                             MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
        if (address == MAP_FAILED)
            return fail_no_memory();
        touch(job, address);
        munmap(address, job->page_size);
    }
    return 0;
}

static int by_driver(void *context) {
    const job *job = context;
    return bare_memory_repeat(job->device, job->page_size, job->repeats);
}

/* A page must come back as zeros, although it was left dirty. */
static int verify(void *context) {
    job *job = context;
    char *last = (char *)carpool_buffer_address(job->buffer) + job->page_size - sizeof(uint64_t);
    carpool_range page = {0, job->page_size};
    uint64_t found = 0, dirt = UINT64_MAX;
    int status = carpool_elastic_commit(job->buffer, &page, 1, NULL)
                     ?: carpool_memory_copy(job->device->name, &found, last, sizeof found);
    if (status == 0)
        status = carpool_memory_copy(job->device->name, last, &dirt, sizeof dirt)
                     ?: carpool_elastic_decommit(job->buffer, &page, 1, 1);
    return status == 0 && (found || !job->all_zero) ? fail(EIO, "a new page is not zero") : status;
}

static int run(const device *device, trial *trial, uint64_t page_size, json_t *rows) {
    job job = {device, NULL, page_size, BYTES_IN_A_RUN / page_size, true};
    carpool_elastic_options options = {sizeof options, device->name, .page_size = page_size};
    int status = carpool_elastic_create(PAGES * page_size, &options, &job.buffer);
    if (status < 0)
        return status;
    trial->repeats = job.repeats;
    trial->rounds = 15;
    trial->context = &job;
    trial->prepare = trial->verify = verify;
    status = trial_run(trial, rows);
    trial->context = NULL;
    carpool_buffer_close(job.buffer);
    return status;
}

int suite_elastic(const arguments *arguments, json_t *rows) {
    trial large = {.work = "commit and decommit a page of 2 MiB",
                   .contenders = {{"carpool", by_carpool, NULL},
                                  {"mmap", in_ordinary_pages, NULL},
                                  {"mmap, shared", in_shared_pages, NULL},
                                  {"mmap, huge pages", in_huge_pages, NULL}}};
    trial small = {.work = "commit and decommit a page of 64 KiB",
                   .contenders = {large.contenders[0], large.contenders[1], large.contenders[2]}};
    const device *device = NULL;
    int status = device_find(arguments->device, &device);
    if (status != 0)
        return status;
    if (device_on_host(device))
        return run(device, &large, HOST_HUGE_PAGE, rows) ?: run(device, &small, SMALL_PAGE, rows);
    large.contenders[1] = (contender){"the driver's calls", by_driver, NULL};
    large.contenders[2] = (contender){0};
    return run(device, &large, HOST_HUGE_PAGE, rows);
}
