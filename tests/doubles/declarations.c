/* Compiles only if Carpool's declarations of the drivers agree with the vendors' headers. */
#include "device/vendors/cuda_api.h"
#include "device/vendors/hip_api.h"
#include "device/vendors/opencl_api.h"
#include "preempt/cuda/api.h"
#include "preempt/preload/nvml.h"

#include <CL/cl.h>
#include <cuda.h>
#include <hip/hip_runtime_api.h>
#include <nvml.h>

/* Some are pointers, which clang would not take in the assertion itself. */
#define SAME_VALUE(ours, theirs, value)                                                            \
    _Static_assert(__builtin_constant_p((long)(theirs)) ? (long)(ours) == (long)(theirs) : 0,      \
                   #theirs);
#define SAME_SIZE(ours, theirs) _Static_assert(sizeof(ours) == sizeof(theirs), #theirs)
#define SAME_FIELD(ours, our_field, theirs, their_field)                                           \
    _Static_assert(offsetof(ours, our_field) == offsetof(theirs, their_field) &&                   \
                       sizeof((ours *)0)->our_field == sizeof((theirs *)0)->their_field,           \
                   #theirs "." #their_field)

CUDA_CONSTANTS(SAME_VALUE)
SAME_SIZE(cu_uuid, CUuuid);
SAME_SIZE(cu_ipc, CUipcMemHandle);
SAME_SIZE(cu_properties, CUmemAllocationProp);
SAME_SIZE(cu_access, CUmemAccessDesc);
SAME_FIELD(cu_properties, type, CUmemAllocationProp, type);
SAME_FIELD(cu_properties, handle_types, CUmemAllocationProp, requestedHandleTypes);
SAME_FIELD(cu_properties, location.type, CUmemAllocationProp, location.type);
SAME_FIELD(cu_properties, location.id, CUmemAllocationProp, location.id);
SAME_FIELD(cu_properties, rdma, CUmemAllocationProp, allocFlags.gpuDirectRDMACapable);
SAME_SIZE(cu_copy_attributes, CUmemcpyAttributes);
SAME_FIELD(cu_copy_attributes, order, CUmemcpyAttributes, srcAccessOrder);
SAME_FIELD(cu_access, location, CUmemAccessDesc, location);
SAME_FIELD(cu_access, flags, CUmemAccessDesc, flags);

SHIM_CONSTANTS(SAME_VALUE)
SAME_FIELD(cu_properties, location, CUmemPoolProps, location);
SAME_SIZE(cu_launch, CUlaunchConfig);
SAME_SIZE(cu_launch_attribute, CUlaunchAttribute);
SAME_SIZE(cu_flat_array, CUDA_ARRAY_DESCRIPTOR);
SAME_SIZE(cu_array, CUDA_ARRAY3D_DESCRIPTOR);
SAME_FIELD(cu_launch, grid[2], CUlaunchConfig, gridDimZ);
SAME_FIELD(cu_launch, stream, CUlaunchConfig, hStream); // NOLINT(bugprone-sizeof-expression)
SAME_FIELD(cu_launch, attribute_count, CUlaunchConfig, numAttrs);
SAME_FIELD(cu_flat_array, channels, CUDA_ARRAY_DESCRIPTOR, NumChannels);
SAME_FIELD(cu_array, channels, CUDA_ARRAY3D_DESCRIPTOR, NumChannels);
SAME_FIELD(cu_array, flags, CUDA_ARRAY3D_DESCRIPTOR, Flags);

SAME_VALUE(NVML_NO_FUNCTION, NVML_ERROR_FUNCTION_NOT_FOUND, )
SAME_VALUE(NVML_UUID_CAPACITY, NVML_DEVICE_UUID_V2_BUFFER_SIZE, )
SAME_SIZE(nvml_memory, nvmlMemory_t);
SAME_SIZE(nvml_memory_v2, nvmlMemory_v2_t);
SAME_FIELD(nvml_memory, unused, nvmlMemory_t, free);
SAME_FIELD(nvml_memory_v2, reserved, nvmlMemory_v2_t, reserved);
SAME_FIELD(nvml_memory_v2, unused, nvmlMemory_v2_t, free);

HIP_CONSTANTS(SAME_VALUE)
SAME_SIZE(hip_uuid, hipUUID);
SAME_SIZE(hip_ipc, hipIpcMemHandle_t);
SAME_SIZE(hip_properties, hipMemAllocationProp);
SAME_SIZE(hip_access, hipMemAccessDesc);
SAME_FIELD(hip_properties, type, hipMemAllocationProp, type);
SAME_FIELD(hip_properties, handle_type, hipMemAllocationProp, requestedHandleType);
SAME_FIELD(hip_properties, location.type, hipMemAllocationProp, location.type);
SAME_FIELD(hip_properties, location.id, hipMemAllocationProp, location.id);
SAME_FIELD(hip_access, location, hipMemAccessDesc, location);
SAME_FIELD(hip_access, flags, hipMemAccessDesc, flags);

OPENCL_CONSTANTS(SAME_VALUE)

/* With the structs and handles known to match, each signature must be the vendor's exactly. An enum
 * is compatible with unsigned, so those need no renaming. */
#define cu_uuid CUuuid
#define cu_properties CUmemAllocationProp
#define cu_access CUmemAccessDesc
#define cu_copy_attributes CUmemcpyAttributes
#define hip_copy_attributes hipMemcpyAttributes
#define cu_context CUcontext
#define cu_stream CUstream
#define cu_event CUevent
#define cu_module CUmodule
#define cu_function CUfunction
#define cu_kernel CUkernel
#define cu_library CUlibrary
#define cu_pool CUmemoryPool
#define cu_executable CUgraphExec
#define cu_green_context CUgreenCtx
#define cu_ipc CUipcMemHandle
#define hip_event hipEvent_t
#define hip_ipc hipIpcMemHandle_t
#define hip_uuid hipUUID
#define hip_properties hipMemAllocationProp
#define hip_access hipMemAccessDesc
#define hip_extent hipMemGenericAllocationHandle_t
#define hip_stream hipStream_t
#define ocl_platform cl_platform_id
#define ocl_device cl_device_id
#define ocl_context cl_context
#define ocl_queue cl_command_queue
#define ocl_memory cl_mem

/* A header that defines the name as a macro means another symbol than the one that we look up. */
#define TEXT(name) #name
#define SAME_CALL(result, name, parameters)                                                        \
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), result parameters), #name);      \
    _Static_assert(sizeof #name == sizeof TEXT(name), #name " has a newer version");

CUDA_CALLS(SAME_CALL)
SHIM_CALLS(SAME_CALL)
CUDA_OPTIONAL_CALLS(SAME_CALL)
HIP_OPTIONAL_CALLS(SAME_CALL)
/* Only a deprecated call says whether a device is in use. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
HIP_CALLS(SAME_CALL)
OPENCL_CALLS(SAME_CALL)
