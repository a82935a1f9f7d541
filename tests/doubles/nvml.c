/* A double of libnvidia-ml.so.1, compiled against the real header. It sees every card. */
#include "card.h"

#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <nvml.h>
#include <stdio.h>

static char devices[CARDS];

static int card_of(nvmlDevice_t device) {
    return (int)((char *)device - devices);
}

/* Unlike the driver, it can be started again in a forked child. */
nvmlReturn_t nvmlInit_v2(void) {
    card_forget_parent();
    return card_start("cuda", "CARPOOL_DOUBLE_NO_SUCH_VARIABLE") ? NVML_ERROR_DRIVER_NOT_LOADED
                                                                 : NVML_SUCCESS;
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    return nvmlInit_v2();
}

/* The name from before the versions, which PyTorch looks up. */
nvmlReturn_t nvmlInit(void) {
    return nvmlInit_v2();
}

nvmlReturn_t nvmlShutdown(void) {
    return NVML_SUCCESS;
}

const char *nvmlErrorString(nvmlReturn_t result) {
    return result ? "the double refuses" : "Success";
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    *count = CARDS;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    *device = (nvmlDevice_t)(devices + index % CARDS);
    return index < CARDS ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

/* The cards share one address. */
nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *address, nvmlDevice_t *device) {
    return address ? nvmlDeviceGetHandleByIndex_v2(0, device) : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t device, nvmlGpuFabricInfoV_t *fabric) {
    (void)device;
    fabric->state = NVML_GPU_FABRIC_STATE_NOT_SUPPORTED;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned capacity) {
    snprintf(name, capacity, "Double %d", card_of(device));
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *text, unsigned capacity) {
    char uuid[16];
    card_identify(card_of(device), uuid);
    int at = snprintf(text, capacity, "GPU");
    for (int i = 0; i < 16 && (unsigned)at < capacity; i++)
        at += snprintf(text + at, capacity - (unsigned)at, "%s%02x",
                       i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-" : "", uuid[i]);
    return (unsigned)at < capacity ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor) {
    (void)device;
    *major = 9;
    *minor = 0;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    size_t available = 0, total = 0;
    card_measure(card_of(device), &available, &total);
    *memory = (nvmlMemory_t){.total = total, .free = available, .used = total - available};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    nvmlMemory_t first;
    if (memory->version != nvmlMemory_v2)
        return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    nvmlDeviceGetMemoryInfo(device, &first);
    *memory = (nvmlMemory_v2_t){nvmlMemory_v2, first.total, 0, first.free, first.used};
    return NVML_SUCCESS;
}
