/* The routines' names in CUDA and HIP. shmem.h has declared the standard's for both sides. They are
 * defined here only when compiling for the device, so the host's calls go to the library. */
#ifndef CARPOOL_SHMEM_KERNEL_GPU_NAMES_H
#define CARPOOL_SHMEM_KERNEL_GPU_NAMES_H

static __device__ carpool_ctx carpool_default_context;

CARPOOL_INLINE carpool_ctx carpool_context_of(shmem_ctx_t handle) {
    return handle == SHMEM_CTX_DEFAULT ? carpool_default_context : (carpool_ctx)handle;
}

/* clang-format off */
#define CARPOOL_OPEN(...) __VA_ARGS__
#define CARPOOL_DROP_FIRST(first, ...) __VA_ARGS__
#define CARPOOL_BODY(handle, size, ...) \
    { \
        const carpool_ctx ctx = carpool_context_of(handle); \
        const int crew __attribute__((unused)) = size; \
        __VA_ARGS__; \
    }
#define CARPOOL_WITH(specifiers, result, name, size, parameters, ...) \
    specifiers result name(shmem_ctx_t given CARPOOL_OPEN parameters) \
    CARPOOL_BODY(given, size, __VA_ARGS__)
#define CARPOOL_WITHOUT(specifiers, result, name, size, parameters, ...) \
    specifiers result name(CARPOOL_DROP_FIRST parameters) \
    CARPOOL_BODY(SHMEM_CTX_DEFAULT, size, __VA_ARGS__)

#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define CARPOOL_FOR_DEVICE(...) __VA_ARGS__
#else
#define CARPOOL_FOR_DEVICE(...)
#endif
#define CARPOOL_DECLARED extern "C" __host__ __device__ __forceinline__
#define CARPOOL_EXTRA __attribute__((unused)) CARPOOL_INLINE

#define CARPOOL_STANDARD(result, name, ...) CARPOOL_FOR_DEVICE( \
    CARPOOL_WITH(CARPOOL_DECLARED, result, shmem_ctx##name, CARPOOL_ITEM, __VA_ARGS__) \
    CARPOOL_WITHOUT(CARPOOL_DECLARED, result, shmem##name, CARPOOL_ITEM, __VA_ARGS__))
#define CARPOOL_LACKING(result, name, ...) \
    CARPOOL_WITH(CARPOOL_EXTRA, result, shmemx_ctx##name, CARPOOL_ITEM, __VA_ARGS__) \
    CARPOOL_FOR_DEVICE( \
        CARPOOL_WITHOUT(CARPOOL_DECLARED, result, shmem##name, CARPOOL_ITEM, __VA_ARGS__))
#define CARPOOL_CREW(result, name, size, ...) \
    CARPOOL_WITH(CARPOOL_EXTRA, result, shmemx_ctx##name, size, __VA_ARGS__) \
    CARPOOL_WITHOUT(CARPOOL_EXTRA, result, shmemx##name, size, __VA_ARGS__)
#define CARPOOL_CREWS(result, name, ...) \
    CARPOOL_CREW(result, name##_warp, CARPOOL_WARP, __VA_ARGS__) \
    CARPOOL_CREW(result, name##_block, CARPOOL_GROUP, __VA_ARGS__)

CARPOOL_EXTRA int shmemx_ctx_create(shmem_ctx_t ctx, long, shmem_ctx_t *made) {
    *made = (shmem_ctx_t)carpool_take_context(carpool_context_of(ctx), 0);
    return !*made;
}

CARPOOL_FOR_DEVICE(
CARPOOL_DECLARED int shmem_ctx_create(long options, shmem_ctx_t *made) {
    return shmemx_ctx_create(SHMEM_CTX_DEFAULT, options, made);
}

CARPOOL_DECLARED void shmem_wait_until(long *ivar, int cmp, long cmp_value) {
    shmem_long_wait_until(ivar, cmp, cmp_value);
}

CARPOOL_DECLARED void shmem_ctx_destroy(shmem_ctx_t ctx) {
    if (ctx)
        carpool_return_context(carpool_context_of(ctx));
})
/* clang-format on */

#endif
