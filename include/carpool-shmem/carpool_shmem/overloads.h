/* The type-generic names, for C++. */
#ifndef CARPOOL_SHMEM_OVERLOADS_H
#define CARPOOL_SHMEM_OVERLOADS_H

/* A program may include shmem.h within extern "C". */
extern "C++" {

/* clang-format off */
#define CARPOOL_OVERLOAD(result, N, routine, parameters, arguments) \
    inline result shmem##routine parameters { return shmem##N##routine arguments; }
#define CARPOOL_OVERLOAD_BOTH(result, N, routine, parameters, arguments) \
    CARPOOL_OVERLOAD(result, N, routine, parameters, arguments) \
    inline result shmem##routine(shmem_ctx_t ctx, CARPOOL_UNWRAP parameters) { \
        return shmem_ctx##N##routine(ctx, CARPOOL_UNWRAP arguments); \
    }
/* As a template, it gives way to the routine of that name that takes a long. */
#define CARPOOL_OVERLOAD_WEAKLY(result, N, routine, parameters, arguments) \
    template <int = 0> CARPOOL_OVERLOAD(result, N, routine, parameters, arguments)

CARPOOL_RMA_DISTINCT(CARPOOL_RMA, CARPOOL_OVERLOAD_BOTH)
CARPOOL_AMO_DISTINCT(CARPOOL_AMO, CARPOOL_OVERLOAD_BOTH)
CARPOOL_EXTENDED_DISTINCT(CARPOOL_EXTENDED, CARPOOL_OVERLOAD_BOTH)
CARPOOL_BITWISE_DISTINCT(CARPOOL_BITWISE, CARPOOL_OVERLOAD_BOTH)
CARPOOL_RMA_DISTINCT(CARPOOL_ORDERED, CARPOOL_OVERLOAD)
CARPOOL_SUM_DISTINCT(CARPOOL_SUMS, CARPOOL_OVERLOAD)
CARPOOL_MASK_DISTINCT(CARPOOL_MASKS, CARPOOL_OVERLOAD)
#if __cplusplus >= 201103L
CARPOOL_WAIT_DISTINCT(CARPOOL_WAIT, CARPOOL_OVERLOAD_WEAKLY)
#endif

CARPOOL_OVERLOAD(int, _team, _sync, (shmem_team_t team), (team))
inline void shmem_signal_add(shmem_ctx_t ctx, uint64_t *sig_addr, uint64_t signal, int pe) {
    shmem_ctx_signal_add(ctx, sig_addr, signal, pe);
}
inline void shmem_signal_set(shmem_ctx_t ctx, uint64_t *sig_addr, uint64_t signal, int pe) {
    shmem_ctx_signal_set(ctx, sig_addr, signal, pe);
}
/* clang-format on */
}

#endif
