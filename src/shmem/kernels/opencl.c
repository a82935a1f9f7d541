/* Building and launching OpenCL kernels that communicate. They are given the host's own addresses.
 */
#include "base/printout.h"
#include "shmem/kernels/bridge.h"
#include "shmem/kernels/opencl_calls.h"
#include "shmem/kernels/waiting.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#pragma GCC visibility push(default)
#include <shmemx_opencl.h>
#pragma GCC visibility pop

// clang-format off
#define CALLS(X) \
    X(clGetDeviceInfo) X(clCreateProgramWithSource) X(clBuildProgram) X(clGetProgramBuildInfo) \
    X(clReleaseProgram) X(clGetKernelInfo) X(clSetKernelArgSVMPointer) X(clGetCommandQueueInfo) \
    X(clEnqueueNDRangeKernel) X(clSetEventCallback) X(clReleaseEvent) X(clFlush)
// clang-format on

/* A launch learns from the build's options how the kernel was built, and whether it waits. */
#define BUILT_HERE "-DCARPOOL_ON_PROCESSOR="

extern const char kernel_prelude[]; /* the layer, and the headers that are written over it */

static struct { CALLS(OPENCL_MEMBER) } cl;
static bool has_opencl;

static void find_calls(void) {
    bool found = true;
    CALLS(OPENCL_FIND)
    has_opencl = found;
}

static void require_opencl(const char *call) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    require_world(call);
    pthread_once(&once, find_calls);
    if (!has_opencl)
        die(call, "there is no libOpenCL.so.1 of version 2.0 or later");
}

/* 0 if the device does not say. */
static uint64_t property(cl_device_id device, cl_device_info name) {
    uint64_t value = 0;
    return cl.clGetDeviceInfo(device, name, sizeof value, &value, NULL) == CL_SUCCESS ? value : 0;
}

static bool is_processor(cl_device_id device) {
    return property(device, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU;
}

static const char *lack_of(cl_device_id device) {
    uint64_t sharing = property(device, CL_DEVICE_SVM_CAPABILITIES);
    if (property(device, CL_DEVICE_ADDRESS_BITS) != 64)
        return "64-bit addresses";
    if (!(sharing & CL_DEVICE_SVM_FINE_GRAIN_SYSTEM) &&
        !((sharing & CL_DEVICE_SVM_FINE_GRAIN_BUFFER) && is_processor(device)))
        return "fine-grained sharing of the system's memory (SVM)";
    return sharing & CL_DEVICE_SVM_ATOMICS ? NULL : "atomics on shared memory (SVM)";
}

/* The caller frees it. */
static char *build_text(const char *call, cl_program program, cl_device_id device,
                        cl_program_build_info name) {
    size_t size = 0;
    cl.clGetProgramBuildInfo(program, device, name, 0, NULL, &size);
    char *text = require_memory(call, size + 1, 1);
    cl.clGetProgramBuildInfo(program, device, name, size, text, NULL);
    return text;
}

static cl_int build(const char *call, cl_program program, cl_device_id device, const char *source,
                    const char *options) {
    char version[32] = "", *all = NULL, *waiting = kernels_that_wait(source);
    cl.clGetDeviceInfo(device, CL_DEVICE_VERSION, sizeof version, version, NULL);
    bool made = waiting && asprintf(&all, "-cl-std=CL%s %s %s" BUILT_HERE "%d",
                                    strncmp(version, "OpenCL 2", 8) ? "3.0" : "2.0",
                                    options ? options : "", waiting, is_processor(device)) >= 0;
    cl_int result =
        made ? cl.clBuildProgram(program, 1, &device, all, NULL, NULL) : CL_OUT_OF_HOST_MEMORY;
    if (result != CL_SUCCESS) {
        char *log = build_text(call, program, device, CL_PROGRAM_BUILD_LOG);
        warn(call, "the build failed with error %d", result);
        dprintf(2, "%s\n", log);
        free(log);
    }
    free(made ? all : NULL);
    free(waiting);
    return result;
}

/* The program's -D options must not rename anything in the prelude. */
static char *guard_macros(const char *call, const char *options, bool begins) {
    printout lines;
    FILE *out = printout_open(&lines);
    for (const char *at = options; out && at && (at = strstr(at, "-D"));) {
        bool is_option = at == options || isspace(at[-1]);
        at += 2 + strspn(at + 2, " \t");
        int length = 0;
        while (isalnum(at[length]) || at[length] == '_')
            length++;
        if (is_option && length && begins)
            fprintf(out, "#pragma push_macro(\"%.*s\")\n#undef %.*s\n", length, at, length, at);
        else if (is_option && length)
            fprintf(out, "#pragma pop_macro(\"%.*s\")\n", length, at);
    }
    char *text = printout_finish(&lines, out && fputs("\n#line 1\n", out) >= 0);
    if (!text)
        die(call, "the process is out of memory");
    return text;
}

static cl_program create(const char *call, cl_context context, const char *source,
                         const char *options, cl_int *result) {
    char *before = guard_macros(call, options, true), *after = guard_macros(call, options, false);
    const char *parts[] = {before, kernel_prelude, after, source};
    cl_program program =
        cl.clCreateProgramWithSource(context, COUNT_OF(parts), parts, NULL, result);
    free(before);
    free(after);
    return program;
}

cl_program shmemx_cl_build(cl_context context, cl_device_id device, const char *source,
                           const char *options, cl_int *error) {
    const char *call = "shmemx_cl_build";
    char name[256] = "the device";
    cl_int result = source ? CL_INVALID_DEVICE : CL_INVALID_VALUE;
    cl_program program = NULL;
    require_opencl(call);
    cl.clGetDeviceInfo(device, CL_DEVICE_NAME, sizeof name, name, NULL);
    const char *lack = lack_of(device);
    if (lack)
        warn(call, "kernels on %s cannot communicate: it lacks %s", name, lack);
    else if (source)
        program = create(call, context, source, options, &result);
    if (program && (result = build(call, program, device, source, options)) != CL_SUCCESS) {
        cl.clReleaseProgram(program);
        program = NULL;
    }
    if (error)
        *error = result;
    return program;
}

cl_int shmemx_cl_set_arg(cl_kernel kernel, cl_uint index, const void *symmetric) {
    const char *call = "shmemx_cl_set_arg";
    require_opencl(call);
    if (index == 0) {
        warn(call, "argument 0 is the context, which the launch fills in");
        return CL_INVALID_ARG_INDEX;
    }
    if (symmetric && !is_symmetric(symmetric, 1, world.me)) {
        warn(call, "argument %u, %p, is not symmetric", index, symmetric);
        return CL_INVALID_ARG_VALUE;
    }
    return cl.clSetKernelArgSVMPointer(kernel, index, symmetric);
}

/* A compute unit holds at least one, and OpenCL tells no more. */
size_t shmemx_cl_max_groups(cl_device_id device) {
    require_opencl("shmemx_cl_max_groups");
    return property(device, CL_DEVICE_MAX_COMPUTE_UNITS);
}

static cl_int check_launch(const char *call, cl_kernel kernel, cl_device_id device, size_t groups,
                           bool *may_wait) {
    cl_program program = NULL;
    char name[256] = "", mark[sizeof name + 32];
    cl_int result =
        cl.clGetKernelInfo(kernel, CL_KERNEL_PROGRAM, sizeof(cl_program), &program, NULL);
    if (result != CL_SUCCESS)
        return result;
    cl.clGetKernelInfo(kernel, CL_KERNEL_FUNCTION_NAME, sizeof name, name, NULL);
    snprintf(mark, sizeof mark, WAITING_MARK, (int)sizeof name, name);
    char *options = build_text(call, program, device, CL_PROGRAM_BUILD_OPTIONS);
    size_t most = shmemx_cl_max_groups(device);
    *may_wait = groups <= most;
    if (!strstr(options, BUILT_HERE)) {
        warn(call, "the kernel %s was not built by shmemx_cl_build for this device", name);
        result = CL_INVALID_KERNEL;
    } else if (!*may_wait && strstr(options, mark)) {
        warn(call,
             "the kernel %s waits, so its work-groups must all be resident; it has up to %zu, and "
             "the device holds %zu",
             name, groups, most);
        result = CL_INVALID_GLOBAL_WORK_SIZE;
    }
    free(options);
    return result;
}

static bool runs_on_one_thread(cl_command_queue queue, cl_device_id device, size_t groups) {
    cl_command_queue_properties properties = CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE;
    cl.clGetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES, sizeof properties, &properties, NULL);
    return groups == 1 && is_processor(device) &&
           !property(device, CL_DEVICE_MAX_ON_DEVICE_QUEUES) &&
           !(properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE);
}

static void CL_CALLBACK on_end(cl_event event, cl_int status, void *unused) {
    (void)event, (void)status, (void)unused;
    carpool_private_kernel_end();
}

cl_int shmemx_cl_launch(cl_command_queue queue, cl_kernel kernel, cl_uint dims,
                        const size_t *global, const size_t *local) {
    const char *call = "shmemx_cl_launch";
    require_opencl(call);
    if (dims < 1 || dims > 3 || !global)
        return global ? CL_INVALID_WORK_DIMENSION : CL_INVALID_GLOBAL_WORK_SIZE;
    size_t groups = 1; /* without a local size, each item may be one */
    for (cl_uint i = 0; i < dims; i++)
        groups = bytes_of(groups, local && local[i] ? howmany(global[i], local[i]) : global[i]);
    cl_device_id device = NULL;
    carpool_context *context = NULL;
    bool may_wait = false;
    cl_int result =
        cl.clGetCommandQueueInfo(queue, CL_QUEUE_DEVICE, sizeof(cl_device_id), &device, NULL);
    if (result == CL_SUCCESS)
        result = check_launch(call, kernel, device, groups, &may_wait);
    if (result != CL_SUCCESS)
        return result;
    const void *solo_queue = runs_on_one_thread(queue, device, groups) ? queue : NULL;
    if (carpool_private_kernel_begin(may_wait, solo_queue, &context) < 0) {
        warn(call, "%s", carpool_error());
        return CL_OUT_OF_RESOURCES;
    }
    cl_event event = NULL;
    result = cl.clSetKernelArgSVMPointer(kernel, 0, context);
    if (result == CL_SUCCESS)
        result =
            cl.clEnqueueNDRangeKernel(queue, kernel, dims, NULL, global, local, 0, NULL, &event);
    if (result != CL_SUCCESS) {
        carpool_private_kernel_end();
        return result;
    }
    if (cl.clSetEventCallback(event, CL_COMPLETE, on_end, NULL) != CL_SUCCESS)
        die(call, "OpenCL will not say when the kernel ends");
    cl.clReleaseEvent(event);
    return cl.clFlush(queue);
}
