/* The layer for OpenCL C; see ring.h. CARPOOL_ON_PROCESSOR comes with the build's options. */
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#pragma OPENCL EXTENSION cl_khr_int64_extended_atomics : enable

#ifdef cl_khr_fp64
#define CARPOOL_HAS_DOUBLE 1
#else
#define CARPOOL_HAS_DOUBLE 0
#endif

#define CARPOOL_GLOBAL __global
#define CARPOOL_INLINE static inline __attribute__((always_inline))
#define CARPOOL_APART static __attribute__((noinline, unused))
#define CARPOOL_ROUTINE CARPOOL_INLINE __attribute__((overloadable))
#define CARPOOL_OTHER_SPACES(X, ...) X(__private, __VA_ARGS__) X(__local, __VA_ARGS__)
#define CARPOOL_ITEMS_TAKE_TURNS CARPOOL_ON_PROCESSOR
#define CARPOOL_ITEM 0
#define CARPOOL_GROUP 2

typedef char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, carpool_longlong;
typedef uchar uint8_t;
typedef ushort uint16_t;
typedef uint uint32_t;
typedef ulong uint64_t, carpool_ulonglong;
typedef ulong __attribute__((may_alias)) carpool_any_64;
typedef uint __attribute__((may_alias)) carpool_any_32;
typedef ushort __attribute__((may_alias)) carpool_any_16;

typedef __global carpool_context *shmem_ctx_t;
typedef ulong shmem_team_t;

#define SHMEM_CTX_INVALID ((shmem_ctx_t)0)
#define SHMEM_TEAM_INVALID 0UL
#define SHMEM_TEAM_WORLD 1UL
#define SHMEM_TEAM_SHARED 2UL
#ifndef SIZE_MAX
#define SIZE_MAX ((size_t)-1)
#endif

/* The compiler's own fences and atomics have the widest scope, on every device. */
CARPOOL_INLINE void carpool_order(int everything) {
    __atomic_thread_fence(everything ? __ATOMIC_SEQ_CST : __ATOMIC_ACQ_REL);
}

CARPOOL_INLINE ulong carpool_load(ulong address, uint width, int in_order) {
    if (in_order && width == 8)
        return __atomic_load_n((__global carpool_any_64 *)address, __ATOMIC_ACQUIRE);
    if (in_order)
        return __atomic_load_n((__global carpool_any_32 *)address, __ATOMIC_ACQUIRE);
    return width == 8   ? *(volatile __global carpool_any_64 *)address
           : width == 4 ? *(volatile __global carpool_any_32 *)address
           : width == 2 ? *(volatile __global carpool_any_16 *)address
                        : *(volatile __global uchar *)address;
}

CARPOOL_INLINE void carpool_store(ulong address, uint width, ulong value, int in_order) {
    if (in_order)
        __atomic_store_n((__global carpool_any_64 *)address, value, __ATOMIC_RELEASE);
    else if (width == 8)
        *(volatile __global carpool_any_64 *)address = value;
    else if (width == 4)
        *(volatile __global carpool_any_32 *)address = (uint)value;
    else if (width == 2)
        *(volatile __global carpool_any_16 *)address = (ushort)value;
    else
        *(volatile __global uchar *)address = (uchar)value;
}

CARPOOL_INLINE ulong carpool_change(ulong address, uint width, int operation, ulong value,
                                    ulong compare) {
    if (width == 8) {
        CARPOOL_CHANGE_BY_BUILTINS(ulong);
    }
    CARPOOL_CHANGE_BY_BUILTINS(uint);
}

#if CARPOOL_ON_PROCESSOR && defined(__x86_64__)
CARPOOL_INLINE void carpool_call_system(long number, ulong argument) {
    __asm__ volatile("syscall" : "+a"(number) : "D"(argument), "S"(0L) : "rcx", "r11", "memory");
}

/* The builtin for this has a type that OpenCL C makes 128 bits wide, which crashes LLVM. */
CARPOOL_INLINE ulong carpool_clock(void) {
    uint low, high;
    __asm__ volatile("rdtsc" : "=a"(low), "=d"(high));
    return (ulong)high << 32 | low;
}

/* An atomic would wait for the stores to the slot before. This is assembly so that the compiler
 * neither reorders it nor merges the draws of a work-group's items. See solo.c. */
CARPOOL_INLINE int carpool_draw_solo(__global carpool_lane *lane, ulong *ticket) {
    ulong solo;
    if (!*(volatile __global ulong *)&lane->solo)
        return 0;
    __asm__ volatile("movq $1, %[drawing]; movq %[promise], %[solo]; testq %[solo], %[solo]; jz 1f;"
                     "movq %[next], %[ticket]; incq %[next];"
                     "1: movq $0, %[drawing]"
                     : [solo] "=&r"(solo), [ticket] "=&r"(*ticket), [next] "+m"(lane->ticket),
                       [drawing] "=m"(lane->drawing)
                     : [promise] "m"(lane->solo)
                     : "cc", "memory");
    return solo != 0;
}

#define carpool_prefetch(address) __asm__ volatile("prefetchw (%0)" ::"r"(address))
#define CARPOOL_YIELD 24
#define CARPOOL_SLEEP 35
#define CARPOOL_RELAX "pause"
#elif CARPOOL_ON_PROCESSOR && defined(__aarch64__)
CARPOOL_INLINE void carpool_call_system(long number, ulong argument) {
    __asm__ volatile("mov x8, %0; mov x0, %1; mov x1, xzr; svc 0" ::"r"(number), "r"(argument)
                     : "x0", "x1", "x8", "memory");
}

CARPOOL_INLINE ulong carpool_clock(void) {
    ulong ticks;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
}

#define carpool_prefetch(address) __asm__ volatile("prfm pstl1keep, [%0]" ::"r"(address))
#define carpool_draw_solo(lane, ticket) 0
#define CARPOOL_YIELD 124
#define CARPOOL_SLEEP 101
#define CARPOOL_RELAX "isb"
#else
#define carpool_clock() 0UL
#define carpool_draw_solo(lane, ticket) 0
#define carpool_prefetch(address)
#endif

/* On a processor, whoever is waited for may need this very core. */
CARPOOL_APART void carpool_rest(uint round) {
#ifdef CARPOOL_YIELD
    long nap[2] = {0, round < 4096 ? 1000 : 100000};
    if (round < 64)
        __asm__ volatile(CARPOOL_RELAX);
    else
        carpool_call_system(round < 64 + 512 ? CARPOOL_YIELD : CARPOOL_SLEEP, (ulong)nap);
#endif
}

/* Nothing can stop an OpenCL kernel but the end of its process. The loop must seem to have a way out,
 * or PoCL miscompiles the barriers around it. */
CARPOOL_APART void carpool_halt(void) {
    for (volatile int halted = 1; halted;)
        carpool_rest(4096);
}

#define carpool_is_global(address) 1

CARPOOL_INLINE uint carpool_rank(int crew) {
    return crew == CARPOOL_ITEM
               ? 0
               : get_local_id(0) +
                     get_local_size(0) * (get_local_id(1) + get_local_size(1) * get_local_id(2));
}

CARPOOL_INLINE uint carpool_ranks(int crew) {
    return crew == CARPOOL_ITEM ? 1 : get_local_size(0) * get_local_size(1) * get_local_size(2);
}

CARPOOL_INLINE void carpool_meet(int crew) {
    if (crew != CARPOOL_ITEM)
        barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE);
}
