/* OpenCL's functions, found at run time: the program's own, or else the loader's. */
#pragma once

#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <dlfcn.h>
#include <stdbool.h>

// NOLINTBEGIN(bugprone-macro-parentheses): a member's name
#define OPENCL_MEMBER(name) __typeof__(name) *name;
#define OPENCL_FIND(name) found &= (cl.name = (__typeof__(name) *)opencl_symbol(#name)) != NULL;
// NOLINTEND(bugprone-macro-parentheses)

static inline void *opencl_symbol(const char *name) {
    void *found = dlsym(RTLD_DEFAULT, name);
    void *loader = found ? NULL : dlopen("libOpenCL.so.1", RTLD_NOW);
    return loader ? dlsym(loader, name) : found;
}
