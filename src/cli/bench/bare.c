/* Memory that does not come from the pool, for contenders. */
#include "base/text.h"
#include "cli/bench/bench.h"

#include <string.h>
#include <sys/mman.h>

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
