/* Host memory. An extent is a memfd, in huge pages wherever the kernel will give them. */
#include "base/error.h"
#include "base/file.h"
#include "base/fork.h"
#include "base/text.h"
#include "base/thread.h"
#include "base/util.h"
#include "device/device.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22 /* Linux 5.14 */
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

#define HUGE_PAGE (2 * MIB)
#define BACKING_STEP (8 * MIB)

static uint64_t page_size(void) {
    return (uint64_t)sysconf(_SC_PAGESIZE);
}

static int host_create(uint64_t size, extent_handle *extent) {
    int fd = memfd_sized("carpool", size);
    if (fd < 0)
        return fd;
    /* Or a user who was given a read-only fd could reopen it for writing through /proc. */
    if (fchmod(fd, 0444)) {
        fd_close(&fd);
        return fail_errno("cannot protect shared memory");
    }
    *extent = (extent_handle){.fd = fd};
    return 0;
}

static int host_export(const extent_handle *extent, bool writable, pid_t importer,
                       extent_handle *copy) {
    (void)importer;
    char path[48]; /* /proc/self has no fds once the main thread has exited */
    text_format(path, sizeof path, "/proc/thread-self/fd/%d", extent->fd);
    fork_lock();
    int fd = writable ? fcntl(extent->fd, F_DUPFD_CLOEXEC, 0) : open(path, O_RDONLY | O_CLOEXEC);
    fd = fd < 0 ? fail_errno("cannot reopen shared memory as %s", path) : fd_keep_from_children(fd);
    fork_unlock();
    if (fd < 0)
        return fd == -ENOENT ? -EIO : fd; /* callers take ENOENT to be about a name */
    *copy = (extent_handle){.fd = fd};
    return 0;
}

static void host_release(extent_handle *extent) {
    fd_close(&extent->fd);
}

static bool host_is_sealed(const extent_handle *extent) {
    int seals = fcntl(extent->fd, F_GET_SEALS);
    return seals >= 0 && (seals & F_SEAL_WRITE);
}

static bool host_is_genuine(const extent_handle *extent, uint64_t size) {
    return memfd_holds(extent->fd, size) && (fcntl(extent->fd, F_GETFL) & O_ACCMODE) == O_RDWR;
}

static int map_at(void *address, uint64_t size, int fd, uint64_t offset, carpool_access access,
                  bool inherited) {
    int protection = access == CARPOOL_READ ? PROT_READ : PROT_READ | PROT_WRITE;
    int sharing = access == CARPOOL_COPY_ON_WRITE ? MAP_PRIVATE | MAP_NORESERVE : MAP_SHARED;
    fork_lock();
    int status = 0;
    if (mmap(address, size, protection, sharing | MAP_FIXED, fd, (off_t)offset) == MAP_FAILED ||
        (!inherited && madvise(address, size, MADV_DONTFORK)))
        status = fail_errno("cannot map %s", size_format(size).text);
    fork_unlock();
    return status;
}

/* Huge pages are mapped as such only where address and offset agree modulo their size. */
static int host_map(const extent_handle *extent, uint64_t offset, uint64_t size,
                    carpool_access access, bool inherited, void **address) {
    uint64_t lead = offset % page_size(), start = offset - lead;
    uint64_t length = round_up(MAX(size, 1) + lead, page_size());
    uint64_t slack = length >= HUGE_PAGE ? HUGE_PAGE : 0;
    if (!memfd_holds(extent->fd, start + length))
        return fail(EPROTO, "the shared memory is smaller than announced");
    char *area =
        mmap(NULL, length + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (area == MAP_FAILED)
        return fail_errno("cannot map %s", size_format(size).text);
    uint64_t skip = slack ? (start - (uintptr_t)area) % HUGE_PAGE : 0;
    int status = map_at(area + skip, length, extent->fd, start, access, inherited);
    if (status < 0) {
        munmap(area, length + slack);
        return status;
    }
    if (skip)
        munmap(area, skip);
    if (slack > skip)
        munmap(area + skip + length, slack - skip);
    *address = area + skip + lead;
    return 0;
}

static void host_unmap(void *address, uint64_t size) {
    uint64_t lead = (uintptr_t)address % page_size();
    munmap((char *)address - lead, MAX(size, 1) + lead);
}

static void host_populate(void *address, uint64_t size) {
    uint64_t lead = (uintptr_t)address % page_size();
    madvise((char *)address - lead, size + lead, MADV_POPULATE_READ); /* else faults do it later */
}

typedef struct backing {
    int fd;
    char *address;
    uint64_t size;
    const filler *filler;
} backing;

/* Unlike touching a page, this reports a shortage instead of raising SIGBUS. */
static int allocate(int fd, uint64_t offset, uint64_t size) {
    while (fallocate(fd, 0, (off_t)offset, (off_t)size)) {
        if (errno == ENOSPC || errno == ENOMEM)
            return fail(ENOMEM, "the machine is out of memory");
        if (errno != EINTR)
            return fail_errno("cannot back shared memory");
    }
    return 0;
}

/* Collapsing gives huge pages even where shmem_enabled is "never", but needs one page to start
 * from. */
static int back_piece(const backing *job, uint64_t at, uint64_t size) {
    bool huge = size == HUGE_PAGE && allocate(job->fd, at, 1) == 0 &&
                madvise(job->address + at, size, MADV_COLLAPSE) == 0;
    int status = huge ? 0 : allocate(job->fd, at, size);
    if (status == 0)
        host_populate(job->address + at, size);
    return status;
}

static int back_step(void *context, size_t index) {
    const backing *job = context;
    uint64_t start = index * BACKING_STEP, end = MIN(start + BACKING_STEP, job->size);
    int status = 0;
    for (uint64_t at = start; at < end && status == 0; at += HUGE_PAGE) {
        uint64_t size = MIN(HUGE_PAGE, end - at);
        status = back_piece(job, at, size);
        if (status == 0 && job->filler)
            status = job->filler->fill(job->filler->context, job->address, at, at + size);
    }
    return status;
}

static void report_step(void *context) {
    const filler *filler = ((const backing *)context)->filler;
    if (filler && filler->report)
        filler->report(filler->context);
}

static int host_back(const extent_handle *extent, void *address, uint64_t size,
                     const filler *filler) {
    /* Past a control group's limit the kernel kills instead of refusing, so look first. */
    uint64_t total = 0, available = UINT64_MAX;
    if (size >= BACKING_STEP)
        host_measure(&total, &available);
    if (size > available)
        return fail(ENOMEM, "the machine or this process's control group has only %s available",
                    size_format(available).text);
    backing job = {extent->fd, address, size, filler};
    return parallel_for(round_up(size, BACKING_STEP) / BACKING_STEP, back_step, report_step, &job);
}

static void host_discard(const extent_handle *extent, uint64_t size) {
    fallocate(extent->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, (off_t)size);
}

static void host_inherit(void *address, uint64_t size) {
    madvise(address, size, MADV_DOFORK);
}

static int host_seal(const extent_handle *extent, void *address, uint64_t size) {
    if (host_is_sealed(extent))
        return 0;
    /* A mapping of a writable fd stands in the seal's way, whatever its protection. */
    extent_handle read_only = NO_EXTENT;
    int status = host_export(extent, false, 0, &read_only);
    if (status == 0)
        status = map_at(address, size, read_only.fd, 0, CARPOOL_READ, false);
    host_release(&read_only);
    if (status < 0 || fcntl(extent->fd, F_ADD_SEALS, F_SEAL_WRITE) == 0)
        return status;
    status = errno == EBUSY ? fail(EBUSY, "another process still maps it for writing")
                            : fail_errno("cannot seal it");
    map_at(address, size, extent->fd, 0, CARPOOL_READ_WRITE, false);
    return status;
}

const device host_device = {
    .name = "host",
    .uuid = "host",
    .granularity = page_size,
    .measure = host_measure,
    .create = host_create,
    .export = host_export,
    .release = host_release,
    .is_sealed = host_is_sealed,
    .is_genuine = host_is_genuine,
    .map = host_map,
    .unmap = host_unmap,
    .back = host_back,
    .populate = host_populate,
    .discard = host_discard,
    .seal = host_seal,
    .inherit = host_inherit,
};
