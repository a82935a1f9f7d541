/* Giving host memory its pages, a piece at a time, and stopping short of a limit that would kill.
 */
#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "base/thread.h"
#include "base/util.h"
#include "base/wait.h"
#include "device/host.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

#define STEP (8 * MIB)
#define LONGEST_STAND_OFF (100 * MILLISECOND)

typedef struct backing {
    int fd;
    uint64_t offset;
    char *address;
    uint64_t size;
    const filler *filler;
    _Atomic uint64_t done, refused_huge; /* bytes; relaxed: estimates */
} backing;

static int allocate(int fd, uint64_t offset, uint64_t size) {
    while (fallocate(fd, 0, (off_t)offset, (off_t)size)) {
        if (errno == ENOSPC || errno == ENOMEM)
            return fail(ENOMEM, "the machine is out of memory");
        if (errno != EINTR)
            return fail_errno("cannot back shared memory");
    }
    return 0;
}

int host_allocate(int fd, uint64_t offset, uint64_t size) {
    int status = 0;
    for (uint64_t at = 0; at < size && status == 0; at += HOST_HUGE_PAGE) {
        uint64_t piece = MIN(HOST_HUGE_PAGE, size - at);
        status = host_spend_credit(piece) ? 0 : host_check_room(size - at);
        if (status == 0)
            status = allocate(fd, offset + at, piece);
    }
    return status;
}

/* Where the part is the whole file, others may be filling it too. */
uint64_t host_unbacked(int fd, uint64_t size) {
    struct stat file;
    if (fstat(fd, &file) || (uint64_t)file.st_size != size)
        return size;
    return size - MIN(size, (uint64_t)file.st_blocks * 512);
}

/* Two processes may each have taken part of what would do for one. Each then waits for a time of
 * its own, so that one gives up first. */
static int check_room(const backing *job) {
    instant give_up = clock_now();
    bool has_begun = atomic_load_explicit(&job->done, memory_order_relaxed) >= STEP;
    give_up +=
        has_begun ? (instant)(hash_bytes(0, &give_up, sizeof give_up) % LONGEST_STAND_OFF) : 0;
    for (;;) {
        uint64_t left = job->size - atomic_load_explicit(&job->done, memory_order_relaxed);
        int status = host_check_room(MIN(left, host_unbacked(job->fd, job->size)));
        if (status == 0 || clock_now() >= give_up)
            return status;
        wait_for_fd(-1, 0, clock_now() + MILLISECOND);
    }
}

/* Collapsing gives huge pages even where shmem_enabled is "never", but needs one page to start
 * from. At a limit it fails, where small pages would kill. */
static int back_piece(backing *job, uint64_t at, uint64_t size) {
    int status = host_spend_credit(size) ? 0 : check_room(job);
    bool tries = status == 0 && size == HOST_HUGE_PAGE && (job->offset + at) % size == 0;
    bool huge = tries && allocate(job->fd, job->offset + at, 1) == 0 &&
                madvise(job->address + at, size, MADV_COLLAPSE) == 0;
    if (tries && !huge)
        atomic_fetch_add_explicit(&job->refused_huge, size, memory_order_relaxed);
    if (tries && !huge && host_is_near_a_limit())
        status = check_room(job);
    if (status == 0 && !huge)
        status = allocate(job->fd, job->offset + at, size);
    if (status < 0)
        return status;
    madvise(job->address + at, size, MADV_POPULATE_WRITE); /* else faults do it later */
    atomic_fetch_add_explicit(&job->done, size, memory_order_relaxed);
    return 0;
}

static int back_step(void *context, size_t index) {
    backing *job = context;
    uint64_t start = index * STEP, end = MIN(start + STEP, job->size);
    int status = 0;
    for (uint64_t at = start; at < end && status == 0; at += HOST_HUGE_PAGE) {
        uint64_t size = MIN(HOST_HUGE_PAGE, end - at);
        status = back_piece(job, at, size);
        if (status == 0 && job->filler)
            status = job->filler->fill(job->filler->context, job->address + at, at, at + size);
    }
    return status;
}

static void report_step(void *context) {
    const filler *filler = ((const backing *)context)->filler;
    if (filler && filler->report)
        filler->report(filler->context);
}

int host_back(int fd, uint64_t offset, void *address, uint64_t size, const filler *filler) {
    backing job = {fd, offset, address, size, filler, 0, 0};
    int status = size >= STEP ? check_room(&job) : 0;
    if (status == 0)
        status = parallel_for(round_up(size, STEP) / STEP, back_step, report_step, &job);
    uint64_t small = atomic_load_explicit(&job.refused_huge, memory_order_relaxed);
    if (status == 0 && small)
        LOG(WARNING, MEMORY, "%s of %s got no huge pages, and will be slower to attach",
            size_format(small).text, size_format(size).text);
    return status;
}
