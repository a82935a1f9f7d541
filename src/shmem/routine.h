/* How the API's routines are defined. Each is its profiling name, with the plain one as a weak
 * alias. */
#pragma once

#pragma GCC visibility push(default)
#include <pshmem.h>
#include <shmemx.h>
#pragma GCC visibility pop

/* Follow it with the body. */
#define ROUTINE(result, name, parameters)                                                          \
    extern __typeof__(name)(name) __attribute__((weak, alias("p" #name)));                         \
    result p##name parameters

/* Another name for a routine that is defined in the same file. Errors give the newer name. */
#define SYNONYM(name, newer)                                                                       \
    extern __typeof__(name)(name) __attribute__((weak, alias("p" #newer)));                        \
    extern __typeof__(name) p##name __attribute__((alias("p" #newer)));

/* A routine in both forms. The statements have `ctx`, and `call`, which is its name. */
#define WITH_CONTEXT(result, suffix, parameters, ...)                                              \
    ROUTINE(result, shmem##suffix, parameters) {                                                   \
        const char *call = "shmem" #suffix;                                                        \
        shmem_ctx_t ctx = SHMEM_CTX_DEFAULT;                                                       \
        __VA_ARGS__;                                                                               \
    }                                                                                              \
    ROUTINE(result, shmem_ctx##suffix, (shmem_ctx_t ctx, CARPOOL_UNWRAP parameters)) {             \
        const char *call = "shmem_ctx" #suffix;                                                    \
        __VA_ARGS__;                                                                               \
    }

/* One that has no context. */
#define PLAIN(result, suffix, parameters, ...)                                                     \
    ROUTINE(result, shmem##suffix, parameters) {                                                   \
        const char *call = "shmem" #suffix;                                                        \
        __VA_ARGS__;                                                                               \
    }
