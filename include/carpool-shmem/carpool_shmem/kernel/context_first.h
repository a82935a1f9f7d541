/* The routines' names in a language where each takes the context first. It follows the layer. */
#ifndef CARPOOL_SHMEM_KERNEL_CONTEXT_FIRST_H
#define CARPOOL_SHMEM_KERNEL_CONTEXT_FIRST_H

/* clang-format off */
#define CARPOOL_OPEN(...) __VA_ARGS__
#define CARPOOL_DEFINE(result, name, size, parameters, ...) \
    CARPOOL_ROUTINE result name(carpool_ctx ctx CARPOOL_OPEN parameters) { \
        const int crew = size; \
        (void)crew; \
        __VA_ARGS__; \
    }
#define CARPOOL_STANDARD(result, name, ...) \
    CARPOOL_DEFINE(result, shmem_ctx##name, CARPOOL_ITEM, __VA_ARGS__)
#define CARPOOL_LACKING(result, name, ...) \
    CARPOOL_DEFINE(result, shmemx_ctx##name, CARPOOL_ITEM, __VA_ARGS__)
#define CARPOOL_CREWS(result, name, ...) \
    CARPOOL_DEFINE(result, shmemx_ctx##name##_work_group, CARPOOL_GROUP, __VA_ARGS__)
/* clang-format on */

CARPOOL_ROUTINE int shmemx_ctx_create(carpool_ctx ctx, long options, shmem_ctx_t *made) {
    (void)options;
    *made = carpool_take_context(ctx, 0);
    return !*made;
}

CARPOOL_ROUTINE void shmem_ctx_destroy(carpool_ctx ctx) {
    if (ctx)
        carpool_return_context(ctx);
}

#endif
