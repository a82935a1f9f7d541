/* What 'carpool run' preloads into every process of a job. It needs only libc, and does nothing
 * until the CUDA driver or NVML is called; then it loads the shim, whose libraries the program
 * never sees. It also tells the OpenCL layer, if that asks, when libraries are loaded. */
#pragma once

#include "preempt/hooks.h"

typedef void *symbol_finder(void *handle, const char *name);

/* libc's dlsym(). */
symbol_finder *real_dlsym(void);

/* See preempt/loading.h. */
void tell_load_watcher(void);

/* What stands in for a function of the driver, or of NVML. NULL if it is not intercepted. */
void *driver_stub_named(const char *symbol);
void *nvml_stub_named(const char *symbol);

/* NULL unless the library is loaded, and has it. */
void *loaded_function(const char *library, const char *symbol);

/* Loads the shim. NULL if it cannot, and dlerror() then says why. */
void *shim_function(const char *symbol);
