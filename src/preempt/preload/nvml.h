/* What is used of NVML's ABI. A test checks it against nvml.h. */
#pragma once

#include <stdint.h>

#define NVML_LIBRARY "libnvidia-ml.so.1"
#define NVML_NO_FUNCTION 13 /* NVML_ERROR_FUNCTION_NOT_FOUND */
#define NVML_UUID_CAPACITY 96

typedef struct nvml_memory {
    uint64_t total, unused, used;
} nvml_memory;

typedef struct nvml_memory_v2 {
    unsigned version;
    uint64_t total, reserved, unused, used;
} nvml_memory_v2;
