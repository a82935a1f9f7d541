/* Host memory. An extent is a memfd, in huge pages wherever the kernel will give them. */
#include "device/host.h"

#include "base/copy.h"
#include "base/error.h"
#include "base/file.h"
#include "base/fork.h"
#include "base/text.h"
#include "base/thread.h"
#include "base/util.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define COPY_STEP (8 * MIB)
#define UNBACKED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

uint64_t host_page_size(void) {
    return (uint64_t)sysconf(_SC_PAGESIZE);
}

static uint64_t granularity(const device *device) {
    (void)device;
    return host_page_size();
}

static int measure(const device *device, uint64_t *total, uint64_t *available) {
    host_measure(total, available);
    *total = device->size ? MIN(*total, device->size) : *total;
    *available = MIN(*available, *total);
    return 0;
}

static int create(const device *device, uint64_t size, extent_handle *extent) {
    (void)device;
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

static int identify(const device *device, int32_t *importer) {
    (void)device;
    *importer = 0;
    return 0;
}

static int export(const device *device, extent_handle *extent, bool writable, int32_t importer,
                  extent_handle *copy) {
    (void)device, (void)importer;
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

static void release(const device *device, extent_handle *extent) {
    (void)device;
    fd_close(&extent->fd);
}

bool host_is_sealed(int fd) {
    int seals = fcntl(fd, F_GET_SEALS);
    return seals >= 0 && (seals & F_SEAL_WRITE);
}

/* A lock belongs to an open file, which a mapping keeps. */
void *host_mark(int fd) {
    extent_handle own = NO_EXTENT;
    void *page = MAP_FAILED;
    if (export(&host_device, &(extent_handle){.fd = fd}, false, 0, &own) == 0 &&
        fcntl(own.fd, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK}) == 0)
        page = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, own.fd, 0);
    fd_close(&own.fd);
    return page == MAP_FAILED ? NULL : page;
}

bool host_is_marked(int fd) {
    struct flock lock = {.l_type = F_WRLCK};
    return fd >= 0 && fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

bool host_is_genuine(int fd, uint64_t size) {
    return memfd_holds(fd, size) && (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDWR;
}

int host_map_at(void *address, uint64_t size, int fd, uint64_t offset, carpool_access access) {
    int protection = access == CARPOOL_READ ? PROT_READ : PROT_READ | PROT_WRITE;
    int sharing = access == CARPOOL_COPY_ON_WRITE ? MAP_PRIVATE | MAP_NORESERVE : MAP_SHARED;
    if (!memfd_holds(fd, offset + size))
        return fail(EPROTO, "the shared memory is smaller than announced");
    fork_lock();
    int status = 0;
    if (mmap(address, size, protection, sharing | MAP_FIXED, fd, (off_t)offset) == MAP_FAILED ||
        madvise(address, size, MADV_DONTFORK))
        status = fail_errno("cannot map %s", size_format(size).text);
    fork_unlock();
    return status;
}

/* Huge pages are mapped as such only where address and offset agree modulo their size. */
static int reserve_for(uint64_t offset, uint64_t size, void **address) {
    uint64_t slack = size >= HOST_HUGE_PAGE ? HOST_HUGE_PAGE : 0;
    char *area = mmap(NULL, size + slack, PROT_NONE, UNBACKED, -1, 0);
    if (area == MAP_FAILED)
        return fail_errno("cannot map %s", size_format(size).text);
    uint64_t skip = slack ? (offset - (uintptr_t)area) % HOST_HUGE_PAGE : 0;
    if (skip)
        munmap(area, skip);
    if (slack > skip)
        munmap(area + skip + size, slack - skip);
    *address = area + skip;
    return 0;
}

static int reserve(const device *device, uint64_t size, void **address) {
    (void)device;
    return reserve_for(0, size, address);
}

static void unreserve(const device *device, void *address, uint64_t size) {
    (void)device;
    munmap(address, size);
}

static int map(const device *device, extent_handle *extent, void *address, uint64_t size,
               carpool_access access) {
    (void)device;
    return host_map_at(address, size, extent->fd, 0, access);
}

static void unmap(const device *device, void *address, uint64_t size) {
    (void)device;
    (void)mmap(address, size, PROT_NONE, UNBACKED | MAP_FIXED, -1, 0);
}

int host_map_part(int fd, uint64_t offset, uint64_t size, carpool_access access, void **address) {
    uint64_t lead = offset % host_page_size(), start = offset - lead;
    uint64_t length = round_up(MAX(size, 1) + lead, host_page_size());
    void *area = NULL;
    int status = reserve_for(start, length, &area);
    if (status != 0)
        return status;
    status = host_map_at(area, length, fd, start, access);
    if (status < 0)
        munmap(area, length);
    else
        *address = (char *)area + lead;
    return status;
}

void host_unmap_part(void *address, uint64_t size) {
    uint64_t lead = (uintptr_t)address % host_page_size();
    munmap((char *)address - lead, MAX(size, 1) + lead);
}

void host_inherit(void *address, uint64_t size) {
    madvise(address, size, MADV_DOFORK);
}

void host_populate(void *address, uint64_t size) {
    uint64_t lead = (uintptr_t)address % host_page_size();
    madvise((char *)address - lead, size + lead, MADV_POPULATE_READ); /* else faults do it later */
}

static int back(const device *device, const extent_handle *extent, void *address, uint64_t size,
                const filler *filler) {
    (void)device;
    return host_back(extent->fd, 0, address, size, filler);
}

void host_discard(int fd, uint64_t offset, uint64_t size) {
    fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)size);
}

static int seal(const device *device, extent_handle *extent, void *address, uint64_t size) {
    if (host_is_sealed(extent->fd))
        return 0;
    /* A mapping of a writable fd stands in the seal's way, whatever its protection. */
    extent_handle read_only = NO_EXTENT;
    int status = export(device, extent, false, 0, &read_only);
    if (status == 0)
        status = host_map_at(address, size, read_only.fd, 0, CARPOOL_READ);
    release(device, &read_only);
    if (status < 0 || fcntl(extent->fd, F_ADD_SEALS, F_SEAL_WRITE) == 0)
        return status;
    status = errno == EBUSY ? fail(EBUSY, "another process still maps it for writing")
                            : fail_errno("cannot seal it");
    host_map_at(address, size, extent->fd, 0, CARPOOL_READ_WRITE);
    return status;
}

typedef struct copying {
    char *to;
    const char *from; /* NULL: zeros */
    uint64_t size;
} copying;

static int copy_step(void *context, size_t index) {
    const copying *job = context;
    uint64_t at = index * COPY_STEP, size = MIN(COPY_STEP, job->size - at);
    if (!job->from) {
        memset(job->to + at, 0, size);
    } else if (job->size < COPY_STEP) {
        memcpy(job->to + at, job->from + at, size);
    } else {
        copy_streaming(job->to + at, job->from + at, size);
        copy_streaming_end();
    }
    return 0;
}

static int copy(const device *device, void *to, const void *from, uint64_t size) {
    (void)device;
    copying job = {to, from, size};
    size_t steps = round_up(size, COPY_STEP) / COPY_STEP;
    return steps == 1 ? copy_step(&job, 0) : parallel_for(steps, copy_step, NULL, &job);
}

static int zero(const device *device, void *address, uint64_t size) {
    return copy(device, address, NULL, size);
}

static int drain(const device *device) {
    (void)device;
    return 0;
}

static int locate(const device *device, void *address, void **device_address) {
    if (device->needs_objects)
        return fail(ENOTSUP, "its kernels take no host addresses; use a cl_mem");
    *device_address = address;
    return 0;
}

const device_operations host_operations = {
    .granularity = granularity,
    .measure = measure,
    .create = create,
    .identify = identify,
    .export = export,
    .release = release,
    .reserve = reserve,
    .unreserve = unreserve,
    .map = map,
    .unmap = unmap,
    .back = back,
    .seal = seal,
    .zero = zero,
    .copy = copy,
    .drain = drain,
    .locate = locate,
};

static const device_kind host_kind = {.name = "host", .on_host = true, .alignment = 256};

const device host_device = {
    .kind = &host_kind, .operations = &host_operations, .name = "host", .uuid = "host"};
