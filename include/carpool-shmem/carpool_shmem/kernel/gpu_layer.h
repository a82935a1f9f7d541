/* The layer for CUDA and HIP; see ring.h. */
#ifndef CARPOOL_SHMEM_KERNEL_GPU_LAYER_H
#define CARPOOL_SHMEM_KERNEL_GPU_LAYER_H

#define CARPOOL_GLOBAL
#define CARPOOL_INLINE static __device__ __forceinline__
#define CARPOOL_APART static __device__ __attribute__((noinline, unused))
#define CARPOOL_OTHER_SPACES(X, ...)
#define CARPOOL_ITEMS_TAKE_TURNS 0
#define CARPOOL_HAS_DOUBLE 1
#define CARPOOL_ITEM 0
#define CARPOOL_WARP 1
#define CARPOOL_GROUP 2
#define carpool_prefetch(address)
#define carpool_draw_solo(lane, ticket) 0

typedef long long carpool_longlong;
typedef unsigned long long carpool_ulonglong;
typedef carpool_word __attribute__((may_alias)) carpool_any_64;
typedef unsigned __attribute__((may_alias)) carpool_any_32;

CARPOOL_INLINE void carpool_order(int) {
    __threadfence_system();
}

/* Volatile accesses are relaxed ones at the scope of the system. */
CARPOOL_INLINE carpool_word carpool_load(carpool_word address, unsigned width, int in_order) {
    carpool_word value = 0;
    if (!in_order)
        return width == 8   ? *(volatile carpool_any_64 *)address
               : width == 4 ? *(volatile carpool_any_32 *)address
               : width == 2 ? *(volatile unsigned short *)address
                            : *(volatile unsigned char *)address;
#ifdef __HIP__
    value = width == 8 ? __atomic_load_n((carpool_word *)address, __ATOMIC_ACQUIRE)
                       : __atomic_load_n((unsigned *)address, __ATOMIC_ACQUIRE);
#else
    if (width == 8)
        asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
    else
        asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
#endif
    return value;
}

CARPOOL_INLINE void carpool_store(carpool_word address, unsigned width, carpool_word value,
                                  int in_order) {
    if (in_order)
        __threadfence_system();
    if (width == 8)
        *(volatile carpool_any_64 *)address = value;
    else if (width == 4)
        *(volatile carpool_any_32 *)address = (unsigned)value;
    else if (width == 2)
        *(volatile unsigned short *)address = (unsigned short)value;
    else
        *(volatile unsigned char *)address = (unsigned char)value;
}

template <typename T>
CARPOOL_INLINE T carpool_change_as(carpool_word address, int operation, T value, T compare) {
#ifdef __HIP__
    CARPOOL_CHANGE_BY_BUILTINS(T);
#else
    T *word = (T *)address;
    __threadfence_system();
    T old = operation == CARPOOL_DO_ADD            ? atomicAdd_system(word, value)
            : operation == CARPOOL_DO_SWAP         ? atomicExch_system(word, value)
            : operation == CARPOOL_DO_COMPARE_SWAP ? atomicCAS_system(word, compare, value)
            : operation == CARPOOL_DO_AND          ? atomicAnd_system(word, value)
            : operation == CARPOOL_DO_OR           ? atomicOr_system(word, value)
            : operation == CARPOOL_DO_XOR          ? atomicXor_system(word, value)
                                                   : *(volatile T *)word;
    __threadfence_system();
    return old;
#endif
}

CARPOOL_INLINE carpool_word carpool_change(carpool_word address, unsigned width, int operation,
                                           carpool_word value, carpool_word compare) {
    return width == 8 ? carpool_change_as<unsigned long long>(address, operation, value, compare)
                      : carpool_change_as<unsigned>(address, operation, (unsigned)value,
                                                    (unsigned)compare);
}

#ifdef __HIP__
#define CARPOOL_TICK 10e-9

CARPOOL_INLINE carpool_word carpool_clock() {
    return __builtin_amdgcn_s_memrealtime();
}

CARPOOL_INLINE void carpool_rest(unsigned) {
    __builtin_amdgcn_s_sleep(1);
}

__attribute__((noreturn)) CARPOOL_INLINE void carpool_halt() {
    __builtin_trap();
}

CARPOOL_INLINE int carpool_is_global(carpool_word address) {
#ifdef __HIP_DEVICE_COMPILE__
    return !__builtin_amdgcn_is_shared((const void *)address) &&
           !__builtin_amdgcn_is_private((const void *)address);
#else
    return address != 0;
#endif
}
#else
#define CARPOOL_TICK 1e-9

CARPOOL_INLINE carpool_word carpool_clock() {
    carpool_word nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

CARPOOL_INLINE void carpool_rest(unsigned round) {
    if (round >= 1024)
        __nanosleep(200);
}

__attribute__((noreturn)) CARPOOL_INLINE void carpool_halt() {
    __trap();
    __builtin_unreachable();
}

CARPOOL_INLINE int carpool_is_global(carpool_word address) {
    return (int)__isGlobal((const void *)address);
}
#endif

CARPOOL_INLINE unsigned carpool_thread() {
    return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}

CARPOOL_INLINE unsigned carpool_rank(int crew) {
    return crew == CARPOOL_ITEM   ? 0
           : crew == CARPOOL_WARP ? carpool_thread() % warpSize
                                  : carpool_thread();
}

/* A block's last warp may be short. */
CARPOOL_INLINE unsigned carpool_ranks(int crew) {
    unsigned threads = blockDim.x * blockDim.y * blockDim.z;
    unsigned left = threads - carpool_thread() / warpSize * warpSize;
    return crew == CARPOOL_ITEM        ? 1
           : crew == CARPOOL_GROUP     ? threads
           : left < (unsigned)warpSize ? left
                                       : warpSize;
}

CARPOOL_INLINE void carpool_meet(int crew) {
    if (crew == CARPOOL_GROUP)
        __syncthreads();
    if (crew != CARPOOL_WARP)
        return;
#ifdef __HIP__
    __threadfence_block();
    __builtin_amdgcn_wave_barrier();
#else
    __syncwarp(0xffffffffU >> (32 - carpool_ranks(crew)));
#endif
}

#endif
