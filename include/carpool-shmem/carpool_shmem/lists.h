/* The specification's tables of types, and the routines that each table has.
 *
 * A list of types calls X(A, type, name) for each. One that ends in _DISTINCT leaves out the types
 * that are other names for those in it, as generic selection and overloading need. Names begin with
 * an underscore so that a program's macros leave them alone. */
#ifndef CARPOOL_SHMEM_LISTS_H
#define CARPOOL_SHMEM_LISTS_H

/* clang-format off */
/* NOLINTBEGIN(bugprone-macro-parentheses): these take types */
#define CARPOOL_REALS(X, A) X(A, float, _float) X(A, double, _double)
#define CARPOOL_LONG_REALS(X, A) CARPOOL_REALS(X, A) X(A, long double, _longdouble)
#define CARPOOL_COMPLEXES(X, A) X(A, float _Complex, _complexf) X(A, double _Complex, _complexd)
#define CARPOOL_SIGNED(X, A) X(A, int, _int) X(A, long, _long) X(A, long long, _longlong)
#define CARPOOL_UNSIGNED(X, A) \
    X(A, unsigned, _uint) X(A, unsigned long, _ulong) X(A, unsigned long long, _ulonglong)
#define CARPOOL_SHORTS(X, A) X(A, short, _short) X(A, unsigned short, _ushort)

#define CARPOOL_AMO_DISTINCT(X, A) CARPOOL_SIGNED(X, A) CARPOOL_UNSIGNED(X, A)
#define CARPOOL_AMO_TYPES(X, A) \
    CARPOOL_AMO_DISTINCT(X, A) X(A, int32_t, _int32) X(A, int64_t, _int64) \
    X(A, uint32_t, _uint32) X(A, uint64_t, _uint64) X(A, size_t, _size) X(A, ptrdiff_t, _ptrdiff)

#define CARPOOL_EXTENDED_DISTINCT(X, A) CARPOOL_AMO_DISTINCT(X, A) CARPOOL_REALS(X, A)
#define CARPOOL_EXTENDED_TYPES(X, A) CARPOOL_AMO_TYPES(X, A) CARPOOL_REALS(X, A)

#define CARPOOL_BITWISE_DISTINCT(X, A) \
    CARPOOL_UNSIGNED(X, A) X(A, int32_t, _int32) X(A, int64_t, _int64)
#define CARPOOL_BITWISE_TYPES(X, A) \
    CARPOOL_BITWISE_DISTINCT(X, A) X(A, uint32_t, _uint32) X(A, uint64_t, _uint64)

#define CARPOOL_WAIT_DISTINCT(X, A) CARPOOL_AMO_DISTINCT(X, A) CARPOOL_SHORTS(X, A)
#define CARPOOL_WAIT_TYPES(X, A) CARPOOL_AMO_TYPES(X, A) CARPOOL_SHORTS(X, A)

#define CARPOOL_CHARS(X, A) X(A, char, _char) X(A, signed char, _schar) X(A, unsigned char, _uchar)
#define CARPOOL_RMA_DISTINCT(X, A) \
    CARPOOL_WAIT_DISTINCT(X, A) CARPOOL_CHARS(X, A) CARPOOL_LONG_REALS(X, A)
#define CARPOOL_RMA_TYPES(X, A) \
    CARPOOL_WAIT_TYPES(X, A) CARPOOL_CHARS(X, A) CARPOOL_LONG_REALS(X, A) \
    X(A, int8_t, _int8) X(A, int16_t, _int16) X(A, uint8_t, _uint8) X(A, uint16_t, _uint16)

#define CARPOOL_SUM_DISTINCT(X, A) CARPOOL_RMA_DISTINCT(X, A) CARPOOL_COMPLEXES(X, A)
#define CARPOOL_SUM_TYPES(X, A) CARPOOL_RMA_TYPES(X, A) CARPOOL_COMPLEXES(X, A)

#define CARPOOL_MASK_DISTINCT(X, A) \
    CARPOOL_BITWISE_DISTINCT(X, A) X(A, unsigned char, _uchar) X(A, unsigned short, _ushort) \
    X(A, int8_t, _int8) X(A, int16_t, _int16)
#define CARPOOL_MASK_TYPES(X, A) \
    CARPOOL_MASK_DISTINCT(X, A) X(A, uint8_t, _uint8) X(A, uint16_t, _uint16) \
    X(A, uint32_t, _uint32) X(A, uint64_t, _uint64) X(A, size_t, _size)

/* Those of the deprecated routines. */
#define CARPOOL_OLD_EXTENDED(X, A) CARPOOL_SIGNED(X, A) CARPOOL_REALS(X, A)
#define CARPOOL_OLD_INTEGERS(X, A) X(A, short, _short) CARPOOL_SIGNED(X, A)
#define CARPOOL_OLD_ORDERED(X, A) CARPOOL_OLD_INTEGERS(X, A) CARPOOL_LONG_REALS(X, A)
#define CARPOOL_OLD_SUMS(X, A) CARPOOL_OLD_ORDERED(X, A) CARPOOL_COMPLEXES(X, A)

/* Each of these calls R(result, name, routine, (parameters), (arguments)) for each routine. */
#define CARPOOL_RMA(R, T, N) \
    R(void, N, _p, (T *dest, T value, int pe), (dest, value, pe)) \
    R(T, N, _g, (const T *source, int pe), (source, pe)) \
    CARPOOL_DENSE(R, T, N, _put, _get, _put_nbi, _get_nbi, _put_signal, _put_signal_nbi) \
    CARPOOL_STRIDED(R, T, N, _iput, _iget, _ibput, _ibget)
#define CARPOOL_DENSE(R, T, N, put, get, put_nbi, get_nbi, signal, signal_nbi) \
    CARPOOL_MOVE(R, T, N, put) CARPOOL_MOVE(R, T, N, put_nbi) \
    CARPOOL_MOVE(R, T, N, get) CARPOOL_MOVE(R, T, N, get_nbi) \
    CARPOOL_SIGNAL(R, T, N, signal) CARPOOL_SIGNAL(R, T, N, signal_nbi)
#define CARPOOL_STRIDED(R, T, N, iput, iget, ibput, ibget) \
    CARPOOL_ELEMENTS(R, T, N, iput) CARPOOL_ELEMENTS(R, T, N, iget) \
    CARPOOL_BLOCKS(R, T, N, ibput) CARPOOL_BLOCKS(R, T, N, ibget)
#define CARPOOL_MOVE(R, T, N, routine) \
    R(void, N, routine, (T *dest, const T *source, size_t nelems, int pe), \
      (dest, source, nelems, pe))
#define CARPOOL_SIGNAL(R, T, N, routine) \
    R(void, N, routine, (T *dest, const T *source, size_t nelems, uint64_t *sig_addr, \
                         uint64_t signal, int sig_op, int pe), \
      (dest, source, nelems, sig_addr, signal, sig_op, pe))
#define CARPOOL_ELEMENTS(R, T, N, routine) \
    R(void, N, routine, \
      (T *dest, const T *source, ptrdiff_t dst, ptrdiff_t sst, size_t nelems, int pe), \
      (dest, source, dst, sst, nelems, pe))
#define CARPOOL_BLOCKS(R, T, N, routine) \
    R(void, N, routine, (T *dest, const T *source, ptrdiff_t dst, ptrdiff_t sst, size_t bsize, \
                         size_t nblocks, int pe), \
      (dest, source, dst, sst, bsize, nblocks, pe))

#define CARPOOL_UPDATE(R, T, N, plain, fetching, nbi) \
    R(void, N, plain, (T *dest, T value, int pe), (dest, value, pe)) \
    R(T, N, fetching, (T *dest, T value, int pe), (dest, value, pe)) \
    R(void, N, nbi, (T *fetch, T *dest, T value, int pe), (fetch, dest, value, pe))
#define CARPOOL_AMO(R, T, N) \
    CARPOOL_UPDATE(R, T, N, _atomic_add, _atomic_fetch_add, _atomic_fetch_add_nbi) \
    R(void, N, _atomic_inc, (T *dest, int pe), (dest, pe)) \
    R(T, N, _atomic_fetch_inc, (T *dest, int pe), (dest, pe)) \
    R(void, N, _atomic_fetch_inc_nbi, (T *fetch, T *dest, int pe), (fetch, dest, pe)) \
    R(T, N, _atomic_compare_swap, (T *dest, T cond, T value, int pe), (dest, cond, value, pe)) \
    R(void, N, _atomic_compare_swap_nbi, (T *fetch, T *dest, T cond, T value, int pe), \
      (fetch, dest, cond, value, pe))
#define CARPOOL_EXTENDED(R, T, N) \
    CARPOOL_UPDATE(R, T, N, _atomic_set, _atomic_swap, _atomic_swap_nbi) \
    R(T, N, _atomic_fetch, (const T *source, int pe), (source, pe)) \
    R(void, N, _atomic_fetch_nbi, (T *fetch, const T *source, int pe), (fetch, source, pe))
#define CARPOOL_BITWISE(R, T, N) \
    CARPOOL_UPDATE(R, T, N, _atomic_and, _atomic_fetch_and, _atomic_fetch_and_nbi) \
    CARPOOL_UPDATE(R, T, N, _atomic_or, _atomic_fetch_or, _atomic_fetch_or_nbi) \
    CARPOOL_UPDATE(R, T, N, _atomic_xor, _atomic_fetch_xor, _atomic_fetch_xor_nbi)

#define CARPOOL_WAIT(R, T, N) \
    R(void, N, _wait_until, (T *ivar, int cmp, T cmp_value), (ivar, cmp, cmp_value)) \
    R(int, N, _test, (T *ivar, int cmp, T cmp_value), (ivar, cmp, cmp_value)) \
    CARPOOL_SET(R, T, N, void, _wait_until_all, _wait_until_any, _wait_until_some, T) \
    CARPOOL_SET(R, T, N, int, _test_all, _test_any, _test_some, T) \
    CARPOOL_SET(R, T, N, void, _wait_until_all_vector, _wait_until_any_vector, \
                _wait_until_some_vector, const T *) \
    CARPOOL_SET(R, T, N, int, _test_all_vector, _test_any_vector, _test_some_vector, const T *)
#define CARPOOL_SET(R, T, N, result, all, any, some, V) \
    R(result, N, all, (T *ivars, size_t nelems, const int *status, int cmp, V cmp_value), \
      (ivars, nelems, status, cmp, cmp_value)) \
    R(size_t, N, any, (T *ivars, size_t nelems, const int *status, int cmp, V cmp_value), \
      (ivars, nelems, status, cmp, cmp_value)) \
    R(size_t, N, some, \
      (T *ivars, size_t nelems, size_t *indices, const int *status, int cmp, V cmp_value), \
      (ivars, nelems, indices, status, cmp, cmp_value))

#define CARPOOL_COLLECTIVE(R, T, N, routine) \
    R(int, N, routine, (shmem_team_t team, T *dest, const T *source, size_t nelems), \
      (team, dest, source, nelems))
#define CARPOOL_EXCHANGES(R, T, N, broadcast, collect, fcollect, alltoall, alltoalls) \
    R(int, N, broadcast, (shmem_team_t team, T *dest, const T *source, size_t nelems, int root), \
      (team, dest, source, nelems, root)) \
    CARPOOL_COLLECTIVE(R, T, N, collect) CARPOOL_COLLECTIVE(R, T, N, fcollect) \
    CARPOOL_COLLECTIVE(R, T, N, alltoall) \
    R(int, N, alltoalls, (shmem_team_t team, T *dest, const T *source, ptrdiff_t dst, \
                          ptrdiff_t sst, size_t nelems), \
      (team, dest, source, dst, sst, nelems))
#define CARPOOL_ORDERED(R, T, N) \
    CARPOOL_EXCHANGES(R, T, N, _broadcast, _collect, _fcollect, _alltoall, _alltoalls) \
    CARPOOL_COLLECTIVE(R, T, N, _max_reduce) CARPOOL_COLLECTIVE(R, T, N, _min_reduce)
#define CARPOOL_SUMS(R, T, N) \
    CARPOOL_COLLECTIVE(R, T, N, _sum_reduce) CARPOOL_COLLECTIVE(R, T, N, _prod_reduce) \
    CARPOOL_COLLECTIVE(R, T, N, _sum_inscan) CARPOOL_COLLECTIVE(R, T, N, _sum_exscan)
#define CARPOOL_MASKS(R, T, N) \
    CARPOOL_COLLECTIVE(R, T, N, _and_reduce) CARPOOL_COLLECTIVE(R, T, N, _or_reduce) \
    CARPOOL_COLLECTIVE(R, T, N, _xor_reduce)

/* Deprecated. */
#define CARPOOL_OLD_AMO(R, T, N) \
    R(T, N, _cswap, (T *dest, T cond, T value, int pe), (dest, cond, value, pe)) \
    R(T, N, _fadd, (T *dest, T value, int pe), (dest, value, pe)) \
    R(void, N, _add, (T *dest, T value, int pe), (dest, value, pe)) \
    R(T, N, _finc, (T *dest, int pe), (dest, pe)) \
    R(void, N, _inc, (T *dest, int pe), (dest, pe))
#define CARPOOL_OLD_SWAP(R, T, N) \
    R(T, N, _swap, (T *dest, T value, int pe), (dest, value, pe)) \
    R(void, N, _set, (T *dest, T value, int pe), (dest, value, pe)) \
    R(T, N, _fetch, (const T *source, int pe), (source, pe))
#define CARPOOL_OLD_WAIT(R, T, N) R(void, N, _wait, (T *ivar, T cmp_value), (ivar, cmp_value))

#define CARPOOL_UNWRAP(...) __VA_ARGS__
/* NOLINTEND(bugprone-macro-parentheses) */
/* clang-format on */

#endif
