/* The type-generic names, for C11. */
#ifndef CARPOOL_SHMEM_GENERICS_H
#define CARPOOL_SHMEM_GENERICS_H

/* What a pointer to any other type selects. No call of it compiles. */
void shmem_has_no_routine_for_this_type(void);

/* clang-format off */
/* NOLINTBEGIN(bugprone-macro-parentheses): these take types */
#define CARPOOL_FIRST(first, ...) (first)
#define CARPOOL_SECOND(first, second, ...) (second)
#define CARPOOL_CASE(routine, T, N) \
    T *: shmem##N##routine, const T *: shmem##N##routine, volatile T *: shmem##N##routine,
#define CARPOOL_CTX_CASE(routine, T, N) CARPOOL_CASE(routine, T, _ctx##N)
#define CARPOOL_SELECT(pointer, ...) \
    _Generic(pointer, __VA_ARGS__ default: shmem_has_no_routine_for_this_type)

#define CARPOOL_BY_FIRST(types, routine, ...) \
    CARPOOL_SELECT(CARPOOL_FIRST(__VA_ARGS__, 0), types(CARPOOL_CASE, routine))(__VA_ARGS__)
#define CARPOOL_BY_SECOND(types, routine, ...) \
    CARPOOL_SELECT(CARPOOL_SECOND(__VA_ARGS__, 0), types(CARPOOL_CASE, routine))(__VA_ARGS__)
#define CARPOOL_BY_EITHER(types, routine, ...) \
    CARPOOL_SELECT(CARPOOL_FIRST(__VA_ARGS__, 0), types(CARPOOL_CASE, routine) shmem_ctx_t: \
        CARPOOL_SELECT(CARPOOL_SECOND(__VA_ARGS__, 0), types(CARPOOL_CTX_CASE, routine)), \
    )(__VA_ARGS__)

#define shmem_p(...) CARPOOL_BY_EITHER(CARPOOL_RMA_DISTINCT, _p, __VA_ARGS__)
#define shmem_g(...) CARPOOL_BY_EITHER(CARPOOL_RMA_DISTINCT, _g, __VA_ARGS__)
#define shmem_put(...) CARPOOL_BY_EITHER(CARPOOL_RMA_DISTINCT, _put, __VA_ARGS__)
#define shmem_get(...) CARPOOL_BY_EITHER(CARPOOL_RMA_DISTINCT, _get, __VA_ARGS__)
#define shmem_put_nbi(...) CARPOOL_BY_EITHER(CARPOOL_RMA_DISTINCT, _put_nbi, __VA_ARGS__)
#define shmem_get_nbi(...) CARPOOL_BY_EITHER(CARPOOL_RMA_DISTINCT, _get_nbi, __VA_ARGS__)
#define shmem_put_signal(...) CARPOOL_BY_EITHER(CARPOOL_RMA_DISTINCT, _put_signal, __VA_ARGS__)
#define shmem_put_signal_nbi(...) \
    CARPOOL_BY_EITHER(CARPOOL_RMA_DISTINCT, _put_signal_nbi, __VA_ARGS__)
#define shmem_iput(...) CARPOOL_BY_EITHER(CARPOOL_RMA_DISTINCT, _iput, __VA_ARGS__)
#define shmem_iget(...) CARPOOL_BY_EITHER(CARPOOL_RMA_DISTINCT, _iget, __VA_ARGS__)
#define shmem_ibput(...) CARPOOL_BY_EITHER(CARPOOL_RMA_DISTINCT, _ibput, __VA_ARGS__)
#define shmem_ibget(...) CARPOOL_BY_EITHER(CARPOOL_RMA_DISTINCT, _ibget, __VA_ARGS__)

#define shmem_atomic_add(...) CARPOOL_BY_EITHER(CARPOOL_AMO_DISTINCT, _atomic_add, __VA_ARGS__)
#define shmem_atomic_fetch_add(...) \
    CARPOOL_BY_EITHER(CARPOOL_AMO_DISTINCT, _atomic_fetch_add, __VA_ARGS__)
#define shmem_atomic_fetch_add_nbi(...) \
    CARPOOL_BY_EITHER(CARPOOL_AMO_DISTINCT, _atomic_fetch_add_nbi, __VA_ARGS__)
#define shmem_atomic_inc(...) CARPOOL_BY_EITHER(CARPOOL_AMO_DISTINCT, _atomic_inc, __VA_ARGS__)
#define shmem_atomic_fetch_inc(...) \
    CARPOOL_BY_EITHER(CARPOOL_AMO_DISTINCT, _atomic_fetch_inc, __VA_ARGS__)
#define shmem_atomic_fetch_inc_nbi(...) \
    CARPOOL_BY_EITHER(CARPOOL_AMO_DISTINCT, _atomic_fetch_inc_nbi, __VA_ARGS__)
#define shmem_atomic_compare_swap(...) \
    CARPOOL_BY_EITHER(CARPOOL_AMO_DISTINCT, _atomic_compare_swap, __VA_ARGS__)
#define shmem_atomic_compare_swap_nbi(...) \
    CARPOOL_BY_EITHER(CARPOOL_AMO_DISTINCT, _atomic_compare_swap_nbi, __VA_ARGS__)
#define shmem_atomic_set(...) CARPOOL_BY_EITHER(CARPOOL_EXTENDED_DISTINCT, _atomic_set, __VA_ARGS__)
#define shmem_atomic_swap(...) \
    CARPOOL_BY_EITHER(CARPOOL_EXTENDED_DISTINCT, _atomic_swap, __VA_ARGS__)
#define shmem_atomic_swap_nbi(...) \
    CARPOOL_BY_EITHER(CARPOOL_EXTENDED_DISTINCT, _atomic_swap_nbi, __VA_ARGS__)
#define shmem_atomic_fetch(...) \
    CARPOOL_BY_EITHER(CARPOOL_EXTENDED_DISTINCT, _atomic_fetch, __VA_ARGS__)
#define shmem_atomic_fetch_nbi(...) \
    CARPOOL_BY_EITHER(CARPOOL_EXTENDED_DISTINCT, _atomic_fetch_nbi, __VA_ARGS__)
#define shmem_atomic_and(...) CARPOOL_BY_EITHER(CARPOOL_BITWISE_DISTINCT, _atomic_and, __VA_ARGS__)
#define shmem_atomic_fetch_and(...) \
    CARPOOL_BY_EITHER(CARPOOL_BITWISE_DISTINCT, _atomic_fetch_and, __VA_ARGS__)
#define shmem_atomic_fetch_and_nbi(...) \
    CARPOOL_BY_EITHER(CARPOOL_BITWISE_DISTINCT, _atomic_fetch_and_nbi, __VA_ARGS__)
#define shmem_atomic_or(...) CARPOOL_BY_EITHER(CARPOOL_BITWISE_DISTINCT, _atomic_or, __VA_ARGS__)
#define shmem_atomic_fetch_or(...) \
    CARPOOL_BY_EITHER(CARPOOL_BITWISE_DISTINCT, _atomic_fetch_or, __VA_ARGS__)
#define shmem_atomic_fetch_or_nbi(...) \
    CARPOOL_BY_EITHER(CARPOOL_BITWISE_DISTINCT, _atomic_fetch_or_nbi, __VA_ARGS__)
#define shmem_atomic_xor(...) CARPOOL_BY_EITHER(CARPOOL_BITWISE_DISTINCT, _atomic_xor, __VA_ARGS__)
#define shmem_atomic_fetch_xor(...) \
    CARPOOL_BY_EITHER(CARPOOL_BITWISE_DISTINCT, _atomic_fetch_xor, __VA_ARGS__)
#define shmem_atomic_fetch_xor_nbi(...) \
    CARPOOL_BY_EITHER(CARPOOL_BITWISE_DISTINCT, _atomic_fetch_xor_nbi, __VA_ARGS__)

#define shmem_wait_until(...) CARPOOL_BY_FIRST(CARPOOL_WAIT_DISTINCT, _wait_until, __VA_ARGS__)
#define shmem_wait_until_all(...) \
    CARPOOL_BY_FIRST(CARPOOL_WAIT_DISTINCT, _wait_until_all, __VA_ARGS__)
#define shmem_wait_until_any(...) \
    CARPOOL_BY_FIRST(CARPOOL_WAIT_DISTINCT, _wait_until_any, __VA_ARGS__)
#define shmem_wait_until_some(...) \
    CARPOOL_BY_FIRST(CARPOOL_WAIT_DISTINCT, _wait_until_some, __VA_ARGS__)
#define shmem_wait_until_all_vector(...) \
    CARPOOL_BY_FIRST(CARPOOL_WAIT_DISTINCT, _wait_until_all_vector, __VA_ARGS__)
#define shmem_wait_until_any_vector(...) \
    CARPOOL_BY_FIRST(CARPOOL_WAIT_DISTINCT, _wait_until_any_vector, __VA_ARGS__)
#define shmem_wait_until_some_vector(...) \
    CARPOOL_BY_FIRST(CARPOOL_WAIT_DISTINCT, _wait_until_some_vector, __VA_ARGS__)
#define shmem_test(...) CARPOOL_BY_FIRST(CARPOOL_WAIT_DISTINCT, _test, __VA_ARGS__)
#define shmem_test_all(...) CARPOOL_BY_FIRST(CARPOOL_WAIT_DISTINCT, _test_all, __VA_ARGS__)
#define shmem_test_any(...) CARPOOL_BY_FIRST(CARPOOL_WAIT_DISTINCT, _test_any, __VA_ARGS__)
#define shmem_test_some(...) CARPOOL_BY_FIRST(CARPOOL_WAIT_DISTINCT, _test_some, __VA_ARGS__)
#define shmem_test_all_vector(...) \
    CARPOOL_BY_FIRST(CARPOOL_WAIT_DISTINCT, _test_all_vector, __VA_ARGS__)
#define shmem_test_any_vector(...) \
    CARPOOL_BY_FIRST(CARPOOL_WAIT_DISTINCT, _test_any_vector, __VA_ARGS__)
#define shmem_test_some_vector(...) \
    CARPOOL_BY_FIRST(CARPOOL_WAIT_DISTINCT, _test_some_vector, __VA_ARGS__)

#define shmem_broadcast(...) CARPOOL_BY_SECOND(CARPOOL_RMA_DISTINCT, _broadcast, __VA_ARGS__)
#define shmem_collect(...) CARPOOL_BY_SECOND(CARPOOL_RMA_DISTINCT, _collect, __VA_ARGS__)
#define shmem_fcollect(...) CARPOOL_BY_SECOND(CARPOOL_RMA_DISTINCT, _fcollect, __VA_ARGS__)
#define shmem_alltoall(...) CARPOOL_BY_SECOND(CARPOOL_RMA_DISTINCT, _alltoall, __VA_ARGS__)
#define shmem_alltoalls(...) CARPOOL_BY_SECOND(CARPOOL_RMA_DISTINCT, _alltoalls, __VA_ARGS__)
#define shmem_max_reduce(...) CARPOOL_BY_SECOND(CARPOOL_RMA_DISTINCT, _max_reduce, __VA_ARGS__)
#define shmem_min_reduce(...) CARPOOL_BY_SECOND(CARPOOL_RMA_DISTINCT, _min_reduce, __VA_ARGS__)
#define shmem_sum_reduce(...) CARPOOL_BY_SECOND(CARPOOL_SUM_DISTINCT, _sum_reduce, __VA_ARGS__)
#define shmem_prod_reduce(...) CARPOOL_BY_SECOND(CARPOOL_SUM_DISTINCT, _prod_reduce, __VA_ARGS__)
#define shmem_sum_inscan(...) CARPOOL_BY_SECOND(CARPOOL_SUM_DISTINCT, _sum_inscan, __VA_ARGS__)
#define shmem_sum_exscan(...) CARPOOL_BY_SECOND(CARPOOL_SUM_DISTINCT, _sum_exscan, __VA_ARGS__)
#define shmem_and_reduce(...) CARPOOL_BY_SECOND(CARPOOL_MASK_DISTINCT, _and_reduce, __VA_ARGS__)
#define shmem_or_reduce(...) CARPOOL_BY_SECOND(CARPOOL_MASK_DISTINCT, _or_reduce, __VA_ARGS__)
#define shmem_xor_reduce(...) CARPOOL_BY_SECOND(CARPOOL_MASK_DISTINCT, _xor_reduce, __VA_ARGS__)

#define CARPOOL_IF_FIRST(type, then, otherwise, ...) \
    _Generic(CARPOOL_FIRST(__VA_ARGS__, 0), type: (then), default: (otherwise))(__VA_ARGS__)
#define shmem_sync(...) CARPOOL_IF_FIRST(shmem_team_t, shmem_team_sync, shmem_sync, __VA_ARGS__)
#define shmem_signal_add(...) \
    CARPOOL_IF_FIRST(shmem_ctx_t, shmem_ctx_signal_add, shmem_signal_add, __VA_ARGS__)
#define shmem_signal_set(...) \
    CARPOOL_IF_FIRST(shmem_ctx_t, shmem_ctx_signal_set, shmem_signal_set, __VA_ARGS__)
/* NOLINTEND(bugprone-macro-parentheses) */
/* clang-format on */

#endif
