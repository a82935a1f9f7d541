/* The functions that stand in for NVML's, since some programs size themselves by what it says. */
#include "preempt/preload/nvml.h"

#include "preempt/preload/preload.h"

#include <stdbool.h>
#include <string.h>

typedef unsigned measurer(void *device, void *memory);
typedef unsigned identifier(void *device, char *uuid, unsigned capacity);

/* A card that the job may have all of is left as NVML described it. */
static bool shrink(void *device, uint64_t *unused, uint64_t *total) {
    identifier *identify = (identifier *)loaded_function(NVML_LIBRARY, "nvmlDeviceGetUUID");
    shim_shrinker *shrinker = (shim_shrinker *)shim_function(SHIM_SHRINKER);
    char uuid[NVML_UUID_CAPACITY];
    uint64_t real_unused = *unused, real_total = *total;
    if (identify && shrinker && identify(device, uuid, sizeof uuid) == 0)
        shrinker(uuid, unused, total);
    return *unused != real_unused || *total != real_total;
}

static unsigned ask(const char *symbol, void *device, void *memory) {
    measurer *measure = (measurer *)loaded_function(NVML_LIBRARY, symbol);
    return measure ? measure(device, memory) : NVML_NO_FUNCTION;
}

static unsigned measure(void *device, void *answer) {
    unsigned result = ask("nvmlDeviceGetMemoryInfo", device, answer);
    nvml_memory *memory = answer;
    if (result == 0 && shrink(device, &memory->unused, &memory->total))
        memory->used = memory->total - memory->unused;
    return result;
}

static unsigned measure_v2(void *device, void *answer) {
    unsigned result = ask("nvmlDeviceGetMemoryInfo_v2", device, answer);
    nvml_memory_v2 *memory = answer;
    if (result == 0 && shrink(device, &memory->unused, &memory->total)) {
        memory->reserved = 0;
        memory->used = memory->total - memory->unused;
    }
    return result;
}

__attribute__((visibility("default"), alias("measure"))) measurer nvmlDeviceGetMemoryInfo;
__attribute__((visibility("default"), alias("measure_v2"))) measurer nvmlDeviceGetMemoryInfo_v2;

void *nvml_stub_named(const char *symbol) {
    return strcmp(symbol, "nvmlDeviceGetMemoryInfo") == 0      ? (void *)measure
           : strcmp(symbol, "nvmlDeviceGetMemoryInfo_v2") == 0 ? (void *)measure_v2
                                                               : NULL;
}
