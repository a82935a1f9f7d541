/* The first OpenCL device, for the examples. */
#pragma once

#include <shmemx_opencl.h>
#include <stdio.h>

static cl_context context;
static cl_command_queue queue;

static void require(cl_int result, const char *what) {
    if (result != CL_SUCCESS) {
        fprintf(stderr, "cannot %s: error %d\n", what, result);
        shmem_global_exit(1);
    }
}

static cl_kernel build(const char *source, const char *options, const char *name) {
    cl_platform_id platform = NULL;
    cl_device_id device = NULL;
    cl_int result = CL_SUCCESS;
    require(clGetPlatformIDs(1, &platform, NULL), "find a platform");
    require(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL), "find a device");
    context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    queue = clCreateCommandQueueWithProperties(context, device, NULL, &result);
    require(result, "use the device");
    cl_program program = shmemx_cl_build(context, device, source, options, &result);
    require(result, "build the kernel");
    return clCreateKernel(program, name, NULL);
}

/* Runs it as one work-group, whose arguments after the context are symmetric. */
static void run(cl_kernel kernel, size_t items, void *const *arguments) {
    for (cl_uint i = 0; arguments[i]; i++)
        require(shmemx_cl_set_arg(kernel, i + 1, arguments[i]), "set an argument");
    shmem_barrier_all();
    require(shmemx_cl_launch(queue, kernel, 1, &items, &items), "launch");
    require(clFinish(queue), "finish");
    shmem_barrier_all();
}

#define TEXT(...) #__VA_ARGS__
#define DEFINE(name) " -D" #name "=" EXPANDED(name)
#define EXPANDED(value) TEXT(value)
