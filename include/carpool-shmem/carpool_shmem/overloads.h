/* The type-generic names, for C++. */
#ifndef CARPOOL_SHMEM_OVERLOADS_H
#define CARPOOL_SHMEM_OVERLOADS_H

/* A program may include shmem.h within extern "C". */
extern "C++" {

#include <complex>

/* clang-format off */
#define CARPOOL_OVERLOAD(result, N, routine, parameters, arguments) \
    CARPOOL_ANYWHERE inline result shmem##routine parameters { \
        return shmem##N##routine arguments; \
    }
#define CARPOOL_OVERLOAD_BOTH(result, N, routine, parameters, arguments) \
    CARPOOL_OVERLOAD(result, N, routine, parameters, arguments) \
    CARPOOL_ANYWHERE inline result shmem##routine(shmem_ctx_t ctx, CARPOOL_UNWRAP parameters) { \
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

/* std::complex is laid out as C's type is. */
#define CARPOOL_FOR_STD(name, T, N, routine) \
    inline int name(shmem_team_t team, std::complex<T> *dest, const std::complex<T> *source, \
                    size_t nelems) { \
        return shmem##N##routine(team, reinterpret_cast<T _Complex *>(dest), \
                                 reinterpret_cast<const T _Complex *>(source), nelems); \
    }
#define CARPOOL_FOR_STDS(routine) \
    CARPOOL_FOR_STD(shmem##routine, float, _complexf, routine) \
    CARPOOL_FOR_STD(shmem##routine, double, _complexd, routine) \
    CARPOOL_FOR_STD(shmem_complexf##routine, float, _complexf, routine) \
    CARPOOL_FOR_STD(shmem_complexd##routine, double, _complexd, routine)

CARPOOL_FOR_STDS(_sum_reduce) CARPOOL_FOR_STDS(_prod_reduce)
CARPOOL_FOR_STDS(_sum_inscan) CARPOOL_FOR_STDS(_sum_exscan)

CARPOOL_OVERLOAD(int, _team, _sync, (shmem_team_t team), (team))
CARPOOL_ANYWHERE
inline void shmem_signal_add(shmem_ctx_t ctx, uint64_t *sig_addr, uint64_t signal, int pe) {
    shmem_ctx_signal_add(ctx, sig_addr, signal, pe);
}
CARPOOL_ANYWHERE
inline void shmem_signal_set(shmem_ctx_t ctx, uint64_t *sig_addr, uint64_t signal, int pe) {
    shmem_ctx_signal_set(ctx, sig_addr, signal, pe);
}
/* clang-format on */
}

#endif
