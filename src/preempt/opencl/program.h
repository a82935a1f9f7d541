/* Programs and kernels. The program's own objects are built from its own source and never change,
 * so every query about them is the driver's. Rewritten variants are separate, private programs. */
#pragma once

#include "preempt/opencl/layer.h"
#include "preempt/rewrite/source.h"

#define MAX_VARIANTS 16 /* of a kernel */

/* One build of a program. Only the list and the references change, under the lock. */
typedef struct build {
    _Atomic unsigned references;
    pthread_mutex_t lock;
    char *source, *options, *others; /* see source_examine() */
    const char *obstacle;            /* to cutting any of its kernels */
    SLIST_HEAD(, routine) routines;
} build;

typedef struct variant {
    launch_shape shape;
    bool guarded;
    cl_program program; /* NULL if it does not build */
} variant;

/* A kernel function of a build. It lives as long as that does, and a reference is one to that. */
typedef struct routine {
    SLIST_ENTRY(routine) link;
    build *build;
    char *name;
    kernel_traits traits;

    /* From its launches. They are advice, and relaxed. */
    _Atomic double item_time; /* nanoseconds */
    _Atomic uint64_t scalars;
    _Atomic uint64_t timings, untimed_launches, builds; /* counts */
    _Atomic instant uncut_time;                         /* since a variant was last built */

    pthread_mutex_t lock; /* held while one is */
    variant variants[MAX_VARIANTS];
    size_t variant_count;
} routine;

typedef enum argument_kind {
    ARGUMENT_UNSET,
    ARGUMENT_VALUE,
    ARGUMENT_NULL, /* local memory, or no buffer */
    ARGUMENT_SHARED,
} argument_kind;

typedef struct argument {
    argument_kind kind;
    size_t size;
    union {
        void *pointer; /* a shared address; or the bytes of a value that is too large for `bytes` */
        char bytes[16];
    };
} argument;

/* Like the driver's kernel, it is for one thread at a time. */
typedef struct kernel {
    registered key;
    routine *routine;
    const char *obstacle;
    cl_uint count;
    argument arguments[];
} kernel;

/* programs.c. The first gives a reference, or NULL. */
routine *routine_find(cl_program program, const char *name);
routine *routine_share(routine *routine);
void routine_drop(routine *routine);

/* `scalars` is a hash of the arguments that could change how long it takes. */
void routine_record(routine *routine, uint64_t items, uint64_t scalars, instant took, bool whole);

/* Gives a program that lasts as long as the routine, or else NULL. An obstacle is then set, unless
 * it is only that `may_build` is false. */
cl_program routine_variant(routine *routine, cl_context context, cl_device_id device,
                           const launch_shape *shape, bool guarded, bool may_build,
                           const char **obstacle);

/* kernels.c */
kernel *kernel_of(cl_kernel handle);
const char *kernel_obstacle(const kernel *kernel);
uint64_t kernel_scalars(const kernel *kernel);

/* Gives its arguments to another, and a reference to each object among them to `kept`, which has a
 * place for each. */
typedef struct kept_object {
    cl_mem memory;
    cl_sampler sampler;
} kept_object;

cl_int kernel_copy_arguments(const kernel *from, cl_kernel to, kept_object *kept);
