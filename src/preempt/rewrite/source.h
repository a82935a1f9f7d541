/* What can be told of an OpenCL C kernel without preprocessing it, and rewriting it so that it can
 * be cut. Whatever is in doubt counts against cutting. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Of a kernel and everything that it might call. An obstacle completes "the kernel ...". */
typedef struct kernel_traits {
    const char *obstacle;       /* NULL, or why it cannot be cut at all */
    const char *guard_obstacle; /* NULL, or why it can only be sliced */
    bool sees_offset;           /* it could tell where a slice begins */
    bool sees_size;             /* or how large it is */
    bool sees_groups;           /* or which local size was chosen for it */
    bool waits_for_peers;       /* as shmemx_cl_build() found */
} kernel_traits;

/* The whole launch, as the kernel is to see it. */
typedef struct launch_shape {
    bool fakes_offset, fakes_size;
    uint64_t offset[3], size[3];
} launch_shape;

/* `others` is the rest of what the compiler reads: included files, and options. */
kernel_traits source_examine(const char *source, const char *others, const char *kernel);

/* A guarded kernel has two more arguments: a word that is 0 while work-groups must not begin, and a
 * byte for each work-group, which is set when it does. The caller frees the result. It is NULL if
 * memory has run out, or the kernel to guard is not found. The shape's values are below 2^32. */
char *source_rewrite(const char *source, const char *kernel, const launch_shape *shape, bool guard);
