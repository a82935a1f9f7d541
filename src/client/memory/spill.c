#include "client/memory/spill.h"

#include "base/error.h"
#include "base/file.h"
#include "base/fork.h"
#include "base/settings.h"
#include "base/text.h"
#include "base/thread.h"
#include "base/util.h"
#include "base/wait.h"
#include "device/host.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#define WRITE_STEP (64 * MIB)
#define SLOW_TO_FREE (16 * MIB)

static int open_nameless(const char *folder) {
    char path[PATH_MAX];
    text_format(path, sizeof path, "%s/carpool-spill-XXXXXX", folder);
    fork_lock();
    int fd = open(folder, O_TMPFILE | O_RDWR | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0 && (errno == EOPNOTSUPP || errno == EISDIR)) {
        fd = mkostemp(path, O_CLOEXEC);
        if (fd >= 0)
            unlink(path);
    }
    fd = fd < 0 ? fail_errno("cannot make a file") : fd_keep_from_children(fd);
    fork_unlock();
    return fd;
}

static int make_room(int fd, uint64_t size) {
    struct statfs disk;
    struct rlimit limit;
    bool in_memory = fstatfs(fd, &disk) == 0 && disk.f_type == TMPFS_MAGIC;
    if (in_memory && !setting_get(SETTING_SPILL_DIR))
        return fail(ENOTSUP, "that folder is itself in memory");
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) /* or we would get SIGXFSZ */
        return fail(EFBIG, "'ulimit -f' allows only %s", size_format(limit.rlim_cur).text);
    if (in_memory && disk.f_blocks && size > (uint64_t)disk.f_bavail * (uint64_t)disk.f_bsize)
        return fail(ENOSPC, "cannot write: %s", strerror(ENOSPC));
    if (in_memory) {
        int status = host_check_room(size) ?: host_allocate(fd, 0, size);
        return status < 0 ? fail_while(status, "that folder is in memory") : 0;
    }
    while (fallocate(fd, 0, 0, (off_t)size) && errno != EOPNOTSUPP)
        if (errno != EINTR)
            return fail_errno("cannot write");
    return 0;
}

static int write_part(int fd, const char *address, uint64_t size, uint64_t offset) {
    int status = 0;
    for (uint64_t at = 0; at < size && status == 0; at += WRITE_STEP) {
        status = at ? wait_check_interrupt() : 0;
        if (status == 0)
            status = file_write_at(fd, address + at, MIN(WRITE_STEP, size - at), offset + at);
    }
    return status;
}

/* On one thread: file systems let one write into a file at a time. */
int spill_write(const char *address, const carpool_range *parts, size_t count, int *spilled) {
    const char *folder = settings_spill_folder();
    uint64_t size = 0, written = 0;
    for (size_t i = 0; i < count; i++)
        size += parts[i].size;
    int fd = open_nameless(folder);
    int status = fd < 0 ? fd : make_room(fd, size);
    for (size_t i = 0; i < count && status == 0; written += parts[i++].size)
        status = write_part(fd, address + parts[i].offset, parts[i].size, written);
    if (status == 0) {
        *spilled = fd;
        return 0;
    }
    if (fd >= 0) {
        (void)!ftruncate(fd, 0);
        fd_close(&fd);
    }
    return fail_while(status, "cannot save %s in %s (CARPOOL_SPILL_DIR)", size_format(size).text,
                      folder);
}

int spill_read_piece(void *fd, char *to, uint64_t start, uint64_t end) {
    int status = file_read_at(*(const int *)fd, to, end - start, start);
    return status < 0 ? fail_while(status, "its saved contents") : 0;
}

/* Waiting for a range reports the errors of the whole file, and this range has no pages. */
int spill_check(int fd) {
    if (sync_file_range(fd, (off_t)1 << 40, 1, SYNC_FILE_RANGE_WAIT_BEFORE) &&
        (errno == EIO || errno == ENOSPC))
        return fail_errno("the disk lost its saved contents");
    return 0;
}

/* Truncating first keeps the slow part outside fork_lock(). It cannot harm a segment's file, which
 * others share, since that is open only for reading. */
static void *truncate_and_close(void *context) {
    int fd = (int)(intptr_t)context;
    (void)!ftruncate(fd, 0);
    fd_close(&fd);
    return NULL;
}

void spill_close(int *fd) {
    struct stat file;
    pthread_t thread;
    void *context = as_pointer((uint64_t)*fd);
    if (fstat(*fd, &file) == 0 && (uint64_t)file.st_size >= SLOW_TO_FREE &&
        thread_start(&thread, "carpool-spill", truncate_and_close, context) == 0)
        pthread_detach(thread);
    else
        truncate_and_close(context);
    *fd = -1;
}
