/* Memory and files that do not come from the pool, for contenders. */
#include "base/file.h"
#include "base/text.h"
#include "bench/bench.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int ordinary_reserve(uint64_t size, int advice, void **address) {
    void *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        return fail_errno("cannot map %s", size_format(size).text);
    madvise(mapped, size, advice);
    *address = mapped;
    return 0;
}

int ordinary_map(uint64_t size, char **address) {
    void *mapped = NULL;
    int status = ordinary_reserve(size, MADV_NORMAL, &mapped);
    if (status == 0 && mapped)
        *address = memset(mapped, 1, size);
    return status;
}

int bare_memory_open(bare_memory *memory, const device *device, uint64_t size) {
    const device_operations *operations = device->operations;
    *memory = (bare_memory){device, NO_EXTENT, NULL, size, false};
    int status = operations->create(device, size, &memory->extent);
    if (status == 0)
        status = operations->reserve(device, size, &memory->address);
    if (status == 0)
        status =
            operations->map(device, &memory->extent, memory->address, size, CARPOOL_READ_WRITE);
    memory->mapped = status == 0;
    return status < 0 ? status
                      : operations->back(device, &memory->extent, memory->address, size, NULL);
}

void bare_memory_close(bare_memory *memory) {
    const device *device = memory->device;
    if (!device)
        return;
    if (memory->mapped)
        device->operations->unmap(device, memory->address, memory->size);
    if (memory->address)
        device->operations->unreserve(device, memory->address, memory->size);
    device->operations->release(device, &memory->extent);
    memory->device = NULL;
}

int bare_memory_repeat(const device *device, uint64_t size, unsigned repeats) {
    int status = 0;
    for (unsigned i = 0; i < repeats && status == 0; i++) {
        bare_memory memory;
        status = bare_memory_open(&memory, device, size);
        bare_memory_close(&memory);
    }
    return status;
}

bool pages_touch(void *address, uint64_t size) {
    volatile uint64_t *words = address;
    bool all_zero = true;
    for (uint64_t i = 0; i < size / 8; i += 4 * KIB / 8) {
        all_zero &= words[i] == 0;
        words[i] = 1;
    }
    return all_zero;
}

int pattern_write(int fd, uint64_t size) {
    static uint64_t words[MIB / 8];
    int status = 0;
    for (uint64_t at = 0; at < size && status == 0; at += sizeof words) {
        pattern_fill(words, sizeof words, at / 8);
        status = file_write_at(fd, words, sizeof words, at);
    }
    if (status == 0 && fsync(fd))
        status = fail_errno("cannot write");
    return status < 0 ? fail_while(status, "%s of test data", size_format(size).text) : 0;
}

int test_file_open(test_file *file, uint64_t size) {
    char path[PATH_MAX];
    text_format(path, sizeof path, "%s/carpool-bench-XXXXXX", getenv("TMPDIR") ?: "/tmp");
    file->fd = mkostemp(path, O_CLOEXEC);
    if (file->fd < 0)
        return fail_errno("cannot make %s", path);
    unlink(path);
    text_format(file->path, sizeof file->path, "/proc/self/fd/%d", file->fd);
    return pattern_write(file->fd, size);
}
