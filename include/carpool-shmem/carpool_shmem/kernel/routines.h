/* The routines that kernels call. The layer says how each is named and declared:
 *
 *   CARPOOL_STANDARD(...)           if the standard has a form with a context
 *   CARPOOL_LACKING(...)            if it has only one without
 *   CARPOOL_CREWS(...)              for each crew larger than an item
 *   CARPOOL_OTHER_SPACES(X, ...)    calls X(space, ...) for each address space but the global
 *
 * The first three take (result, name, (parameters), statements). Each of the parameters comes after
 * a comma. The statements have `ctx` and `crew`. */
#ifndef CARPOOL_SHMEM_KERNEL_ROUTINES_H
#define CARPOOL_SHMEM_KERNEL_ROUTINES_H

/* clang-format off */
/* NOLINTBEGIN(bugprone-macro-parentheses,performance-no-int-to-ptr): these take types */
#if CARPOOL_HAS_DOUBLE
#define CARPOOL_KERNEL_REALS(X) X(float, _float) X(double, _double)
#else
#define CARPOOL_KERNEL_REALS(X) X(float, _float)
#endif
#define CARPOOL_KERNEL_BITWISE(X) \
    X(unsigned, _uint) X(unsigned long, _ulong) X(carpool_ulonglong, _ulonglong) \
    X(int32_t, _int32) X(int64_t, _int64) X(uint32_t, _uint32) X(uint64_t, _uint64)
#define CARPOOL_KERNEL_SIGNED(X) \
    X(int, _int) X(long, _long) X(carpool_longlong, _longlong) X(ptrdiff_t, _ptrdiff)
#define CARPOOL_KERNEL_AMO(X) CARPOOL_KERNEL_BITWISE(X) CARPOOL_KERNEL_SIGNED(X) X(size_t, _size)
#define CARPOOL_KERNEL_MASKS(X) \
    CARPOOL_KERNEL_BITWISE(X) X(size_t, _size) X(unsigned char, _uchar) X(unsigned short, _ushort) \
    X(int8_t, _int8) X(int16_t, _int16) X(uint8_t, _uint8) X(uint16_t, _uint16)
#define CARPOOL_KERNEL_TYPES(X) \
    CARPOOL_KERNEL_MASKS(X) CARPOOL_KERNEL_SIGNED(X) CARPOOL_KERNEL_REALS(X) \
    X(char, _char) X(signed char, _schar) X(short, _short)

#define CARPOOL_TYPE(T) \
    ((int)sizeof(T) | ((T)0.5F != (T)0 ? CARPOOL_IS_REAL : (T)-1 > (T)0 ? 0 : CARPOOL_IS_SIGNED))
#define CARPOOL_TARGET carpool_member(ctx, ctx->team, pe)
#define CARPOOL_NUMBER(pointer) ((carpool_word)(pointer))

#define CARPOOL_CONVERSIONS(T, N) \
    CARPOOL_INLINE carpool_word carpool_bits##N(T value) { \
        union { carpool_word bits; T value; } both = {0}; \
        both.value = value; \
        return both.bits; \
    } \
    CARPOOL_INLINE T carpool_value##N(carpool_word bits) { \
        union { carpool_word bits; T value; } both = {bits}; \
        return both.value; \
    }
CARPOOL_KERNEL_TYPES(CARPOOL_CONVERSIONS)

#define CARPOOL_FOR_ALL(kind, ...) kind(__VA_ARGS__) CARPOOL_CREWS(__VA_ARGS__)

/* ---- Puts and gets ---- */

#define CARPOOL_DEFINE_MOVE(name, T, width, kind, remote, own, blocks) \
    CARPOOL_FOR_ALL(CARPOOL_STANDARD, void, name, \
        (, CARPOOL_GLOBAL T *dest, const CARPOOL_GLOBAL T *source, size_t nelems, int pe), \
        carpool_transfer(ctx, crew, kind, CARPOOL_NUMBER(remote), CARPOOL_NUMBER(own), \
                         carpool_bytes(nelems, width), pe, blocks))
#define CARPOOL_DEFINE_SIGNAL(name, T, width, blocks) \
    CARPOOL_FOR_ALL(CARPOOL_STANDARD, void, name, \
        (, CARPOOL_GLOBAL T *dest, const CARPOOL_GLOBAL T *source, size_t nelems, \
         CARPOOL_GLOBAL uint64_t *sig_addr, uint64_t signal, int sig_op, int pe), \
        carpool_put_signal(ctx, crew, CARPOOL_NUMBER(dest), CARPOOL_NUMBER(source), \
                           carpool_bytes(nelems, width), CARPOOL_NUMBER(sig_addr), signal, sig_op, \
                           pe, blocks))

/* From and to memory that the host cannot reach, an element at a time. E is the element's type. */
#define CARPOOL_PUT_ELEMENTS(space, E, N) \
    for (size_t i = 0; i < nelems; i++) \
        carpool_put_word(ctx, CARPOOL_NUMBER(dest) + i * sizeof(E), sizeof(E), \
                         carpool_bits##N(((const space E *)source)[i]), CARPOOL_TARGET)
#define CARPOOL_DEFINE_NEAR(space, put, get, nbi, T, E, N) \
    CARPOOL_STANDARD(void, put##nbi, \
        (, CARPOOL_GLOBAL T *dest, const space T *source, size_t nelems, int pe), \
        carpool_count(ctx, CARPOOL_PUTS, 1); CARPOOL_PUT_ELEMENTS(space, E, N)) \
    CARPOOL_STANDARD(void, put##_signal##nbi, \
        (, CARPOOL_GLOBAL T *dest, const space T *source, size_t nelems, \
         CARPOOL_GLOBAL uint64_t *sig_addr, uint64_t signal, int sig_op, int pe), \
        CARPOOL_PUT_ELEMENTS(space, E, N); \
        carpool_settle(ctx, 0); \
        carpool_signal(ctx, 0, 0, 0, CARPOOL_NUMBER(sig_addr), signal, sig_op, CARPOOL_TARGET, 0)) \
    CARPOOL_STANDARD(void, get##nbi, \
        (, space T *dest, const CARPOOL_GLOBAL T *source, size_t nelems, int pe), \
        carpool_count(ctx, CARPOOL_GETS, 1); \
        for (size_t i = 0; i < nelems; i++) \
            ((space E *)dest)[i] = carpool_value##N(carpool_get_word( \
                ctx, CARPOOL_NUMBER(source) + i * sizeof(E), sizeof(E), CARPOOL_TARGET)))

#define CARPOOL_DEFINE_BLOCKS(put, get, nbi, T, E, N, blocks) \
    CARPOOL_DEFINE_MOVE(put##nbi, T, sizeof(E), CARPOOL_ASK_PUT, dest, source, blocks) \
    CARPOOL_DEFINE_MOVE(get##nbi, T, sizeof(E), CARPOOL_ASK_GET, source, dest, blocks) \
    CARPOOL_DEFINE_SIGNAL(put##_signal##nbi, T, sizeof(E), blocks) \
    CARPOOL_OTHER_SPACES(CARPOOL_DEFINE_NEAR, put, get, nbi, T, E, N)

#define CARPOOL_DEFINE_RMA(T, N) \
    CARPOOL_DEFINE_BLOCKS(N##_put, N##_get, , T, T, N, 1) \
    CARPOOL_DEFINE_BLOCKS(N##_put, N##_get, _nbi, T, T, N, 0) \
    CARPOOL_STANDARD(void, N##_p, (, CARPOOL_GLOBAL T *dest, T value, int pe), \
        carpool_count(ctx, CARPOOL_PUTS, 1); \
        carpool_put_word(ctx, CARPOOL_NUMBER(dest), sizeof(T), carpool_bits##N(value), \
                         CARPOOL_TARGET)) \
    CARPOOL_STANDARD(T, N##_g, (, const CARPOOL_GLOBAL T *source, int pe), \
        carpool_count(ctx, CARPOOL_GETS, 1); \
        return carpool_value##N( \
            carpool_get_word(ctx, CARPOOL_NUMBER(source), sizeof(T), CARPOOL_TARGET)))

CARPOOL_KERNEL_TYPES(CARPOOL_DEFINE_RMA)
CARPOOL_DEFINE_BLOCKS(_putmem, _getmem, , void, char, _char, 1)
CARPOOL_DEFINE_BLOCKS(_putmem, _getmem, _nbi, void, char, _char, 0)

CARPOOL_STANDARD(void, _signal_set, (, CARPOOL_GLOBAL uint64_t *sig_addr, uint64_t signal, int pe),
    carpool_signal(ctx, 0, 0, 0, CARPOOL_NUMBER(sig_addr), signal, SHMEM_SIGNAL_SET, CARPOOL_TARGET, 0))
CARPOOL_STANDARD(void, _signal_add, (, CARPOOL_GLOBAL uint64_t *sig_addr, uint64_t signal, int pe),
    carpool_signal(ctx, 0, 0, 0, CARPOOL_NUMBER(sig_addr), signal, SHMEM_SIGNAL_ADD, CARPOOL_TARGET, 0))
CARPOOL_FOR_ALL(CARPOOL_STANDARD, void, _fence, (), carpool_complete(ctx, crew, 0))
CARPOOL_FOR_ALL(CARPOOL_STANDARD, void, _quiet, (), carpool_complete(ctx, crew, 1))

/* ---- Atomics. The non-blocking ones complete at once. ---- */

#define CARPOOL_PERFORM(T, N, operation, value, cond, fetches) \
    (carpool_count(ctx, CARPOOL_ATOMICS, 1), \
     carpool_atomic(ctx, CARPOOL_NUMBER(dest), sizeof(T), operation, carpool_bits##N(value), \
                    carpool_bits##N(cond), CARPOOL_TARGET, fetches))
#define CARPOOL_DEFINE_LATER(space, name, T, N, Dest, operation, value, cond, ...) \
    CARPOOL_STANDARD(void, name, (, space T *fetch, Dest dest, __VA_ARGS__), \
        *fetch = carpool_value##N(CARPOOL_PERFORM(T, N, operation, value, cond, 1)))
#define CARPOOL_DEFINE_FETCHING(name, T, N, Dest, operation, value, cond, ...) \
    CARPOOL_STANDARD(T, name, (, Dest dest, __VA_ARGS__), \
        return carpool_value##N(CARPOOL_PERFORM(T, N, operation, value, cond, 1))) \
    CARPOOL_DEFINE_LATER(CARPOOL_GLOBAL, name##_nbi, T, N, Dest, operation, value, cond, __VA_ARGS__) \
    CARPOOL_OTHER_SPACES(CARPOOL_DEFINE_LATER, name##_nbi, T, N, Dest, operation, value, cond, \
                         __VA_ARGS__)
#define CARPOOL_DEFINE_UPDATE(plain, fetching, T, N, operation, value, ...) \
    CARPOOL_STANDARD(void, plain, (, CARPOOL_GLOBAL T *dest, __VA_ARGS__), \
        (void)CARPOOL_PERFORM(T, N, operation, value, 0, 0)) \
    CARPOOL_DEFINE_FETCHING(fetching, T, N, CARPOOL_GLOBAL T *, operation, value, 0, __VA_ARGS__)
#define CARPOOL_DEFINE_OPERAND(plain, fetching, T, N, operation) \
    CARPOOL_DEFINE_UPDATE(plain, fetching, T, N, operation, value, T value, int pe)

#define CARPOOL_DEFINE_AMO(T, N) \
    CARPOOL_DEFINE_OPERAND(N##_atomic_add, N##_atomic_fetch_add, T, N, CARPOOL_DO_ADD) \
    CARPOOL_DEFINE_UPDATE(N##_atomic_inc, N##_atomic_fetch_inc, T, N, CARPOOL_DO_ADD, 1, int pe) \
    CARPOOL_DEFINE_FETCHING(N##_atomic_compare_swap, T, N, CARPOOL_GLOBAL T *, \
                            CARPOOL_DO_COMPARE_SWAP, value, cond, T cond, T value, int pe)
#define CARPOOL_DEFINE_EXTENDED(T, N) \
    CARPOOL_DEFINE_OPERAND(N##_atomic_set, N##_atomic_swap, T, N, CARPOOL_DO_SWAP) \
    CARPOOL_DEFINE_FETCHING(N##_atomic_fetch, T, N, const CARPOOL_GLOBAL T *, CARPOOL_DO_FETCH, 0, \
                            0, int pe)
#define CARPOOL_DEFINE_BITWISE(T, N) \
    CARPOOL_DEFINE_OPERAND(N##_atomic_and, N##_atomic_fetch_and, T, N, CARPOOL_DO_AND) \
    CARPOOL_DEFINE_OPERAND(N##_atomic_or, N##_atomic_fetch_or, T, N, CARPOOL_DO_OR) \
    CARPOOL_DEFINE_OPERAND(N##_atomic_xor, N##_atomic_fetch_xor, T, N, CARPOOL_DO_XOR)

CARPOOL_KERNEL_AMO(CARPOOL_DEFINE_AMO)
CARPOOL_KERNEL_AMO(CARPOOL_DEFINE_EXTENDED)
CARPOOL_KERNEL_REALS(CARPOOL_DEFINE_EXTENDED)
CARPOOL_KERNEL_BITWISE(CARPOOL_DEFINE_BITWISE)

/* ---- Waits and tests ---- */

#define CARPOOL_SURVEY(T, how, waits, indices, value, vector) \
    carpool_survey(ctx, how, waits, CARPOOL_NUMBER(ivars), nelems, indices, CARPOOL_NUMBER(status), \
                   CARPOOL_TYPE(T), cmp, value, vector)
#define CARPOOL_DEFINE_SET(name, suffix, T, result, waits, V, value, vector) \
    CARPOOL_LACKING(result, name##_all##suffix, (, CARPOOL_GLOBAL T *ivars, size_t nelems, \
                    const CARPOOL_GLOBAL int *status, int cmp, V cmp_value), \
        return (result)CARPOOL_SURVEY(T, CARPOOL_ALL, waits, 0, value, vector)) \
    CARPOOL_LACKING(size_t, name##_any##suffix, (, CARPOOL_GLOBAL T *ivars, size_t nelems, \
                    const CARPOOL_GLOBAL int *status, int cmp, V cmp_value), \
        return CARPOOL_SURVEY(T, CARPOOL_ANY, waits, 0, value, vector)) \
    CARPOOL_LACKING(size_t, name##_some##suffix, (, CARPOOL_GLOBAL T *ivars, size_t nelems, \
                    CARPOOL_GLOBAL size_t *indices, const CARPOOL_GLOBAL int *status, int cmp, \
                    V cmp_value), \
        return CARPOOL_SURVEY(T, CARPOOL_SOME, waits, CARPOOL_NUMBER(indices), value, vector))
#define CARPOOL_DEFINE_SETS(name, T, N, result, waits) \
    CARPOOL_DEFINE_SET(name, , T, result, waits, T, carpool_bits##N(cmp_value), 0) \
    CARPOOL_DEFINE_SET(name, _vector, T, result, waits, const CARPOOL_GLOBAL T *, \
                       CARPOOL_NUMBER(cmp_value), 1)

/* One item of the crew waits. */
#define CARPOOL_WAIT_TOGETHER(word, type, value) \
    if (carpool_rank(crew) == 0) { \
        carpool_begin_wait(ctx, CARPOOL_WAITS); \
        carpool_await(ctx, CARPOOL_NUMBER(word), type, cmp, value); \
    } \
    carpool_meet(crew)

#define CARPOOL_DEFINE_WAITS(T, N) \
    CARPOOL_FOR_ALL(CARPOOL_LACKING, void, N##_wait_until, \
        (, CARPOOL_GLOBAL T *ivar, int cmp, T cmp_value), \
        CARPOOL_WAIT_TOGETHER(ivar, CARPOOL_TYPE(T), carpool_bits##N(cmp_value))) \
    CARPOOL_LACKING(int, N##_test, (, CARPOOL_GLOBAL T *ivar, int cmp, T cmp_value), \
        return carpool_compares(ctx, CARPOOL_TYPE(T), cmp, \
                                carpool_watch(ctx, CARPOOL_NUMBER(ivar), sizeof(T)), \
                                carpool_bits##N(cmp_value))) \
    CARPOOL_DEFINE_SETS(N##_wait_until, T, N, void, 1) CARPOOL_DEFINE_SETS(N##_test, T, N, int, 0)

CARPOOL_KERNEL_AMO(CARPOOL_DEFINE_WAITS)

CARPOOL_LACKING(uint64_t, _signal_fetch, (, const CARPOOL_GLOBAL uint64_t *sig_addr),
    return carpool_watch(ctx, CARPOOL_NUMBER(sig_addr), 8))
CARPOOL_LACKING(uint64_t, _signal_wait_until,
    (, CARPOOL_GLOBAL uint64_t *sig_addr, int cmp, uint64_t cmp_value),
    carpool_begin_wait(ctx, CARPOOL_WAITS);
    return carpool_await(ctx, CARPOOL_NUMBER(sig_addr), 8, cmp, cmp_value))
CARPOOL_CREWS(void, _signal_wait_until,
    (, CARPOOL_GLOBAL uint64_t *sig_addr, int cmp, uint64_t cmp_value),
    CARPOOL_WAIT_TOGETHER(sig_addr, 8, cmp_value))

/* ---- Collectives ---- */

#define CARPOOL_DEFINE_COLLECTIVE(name, T, more, collective, ...) \
    CARPOOL_FOR_ALL(CARPOOL_LACKING, int, name, (, shmem_team_t team, CARPOOL_GLOBAL T *dest, \
                    const CARPOOL_GLOBAL T *source, size_t nelems CARPOOL_OPEN more), \
        collective(ctx, crew, CARPOOL_NUMBER(team), __VA_ARGS__); return 0)
#define CARPOOL_DEFINE_EXCHANGE(name, T, width, how, more, root) \
    CARPOOL_DEFINE_COLLECTIVE(name, T, more, carpool_exchange, how, CARPOOL_NUMBER(dest), \
                              CARPOOL_NUMBER(source), carpool_bytes(nelems, width), root)
#define CARPOOL_DEFINE_EXCHANGES(N, suffix, T, width) \
    CARPOOL_DEFINE_EXCHANGE(N##_broadcast##suffix, T, width, CARPOOL_BROADCAST, (, int root), root) \
    CARPOOL_DEFINE_EXCHANGE(N##_fcollect##suffix, T, width, CARPOOL_FCOLLECT, (), 0) \
    CARPOOL_DEFINE_EXCHANGE(N##_collect##suffix, T, width, CARPOOL_COLLECT, (), 0) \
    CARPOOL_DEFINE_EXCHANGE(N##_alltoall##suffix, T, width, CARPOOL_ALLTOALL, (), 0)
#define CARPOOL_DEFINE_REDUCE(name, T, operation) \
    CARPOOL_DEFINE_COLLECTIVE(name, T, (), carpool_reduce, CARPOOL_NUMBER(dest), \
                              CARPOOL_NUMBER(source), nelems, CARPOOL_TYPE(T), operation)

#define CARPOOL_DEFINE_ORDERED(T, N) \
    CARPOOL_DEFINE_EXCHANGES(N, , T, sizeof(T)) \
    CARPOOL_DEFINE_REDUCE(N##_sum_reduce, T, CARPOOL_DO_ADD) \
    CARPOOL_DEFINE_REDUCE(N##_prod_reduce, T, CARPOOL_DO_MULTIPLY) \
    CARPOOL_DEFINE_REDUCE(N##_max_reduce, T, CARPOOL_DO_MAX) \
    CARPOOL_DEFINE_REDUCE(N##_min_reduce, T, CARPOOL_DO_MIN)
#define CARPOOL_DEFINE_MASKS(T, N) \
    CARPOOL_DEFINE_REDUCE(N##_and_reduce, T, CARPOOL_DO_AND) \
    CARPOOL_DEFINE_REDUCE(N##_or_reduce, T, CARPOOL_DO_OR) \
    CARPOOL_DEFINE_REDUCE(N##_xor_reduce, T, CARPOOL_DO_XOR)

CARPOOL_KERNEL_TYPES(CARPOOL_DEFINE_ORDERED)
CARPOOL_KERNEL_MASKS(CARPOOL_DEFINE_MASKS)
CARPOOL_DEFINE_EXCHANGES(, mem, void, 1)

CARPOOL_FOR_ALL(CARPOOL_LACKING, void, _barrier_all, (), carpool_enter(ctx, crew, 1, 1, 0))
CARPOOL_FOR_ALL(CARPOOL_LACKING, void, _sync_all, (), carpool_enter(ctx, crew, 1, 0, 0))
CARPOOL_FOR_ALL(CARPOOL_LACKING, int, _team_sync, (, shmem_team_t team),
    carpool_enter(ctx, crew, CARPOOL_NUMBER(team), 0, 0); return 0)

/* ---- Queries, contexts and the end ---- */

#define CARPOOL_OF_TEAM(field) \
    int slot = carpool_slot_of(ctx, CARPOOL_NUMBER(team)); \
    return slot < 0 ? -1 : CARPOOL_WORLD(ctx)->teams[slot].field

CARPOOL_LACKING(int, _my_pe, (), return CARPOOL_WORLD(ctx)->teams[ctx->team].me)
CARPOOL_LACKING(int, _n_pes, (), return CARPOOL_WORLD(ctx)->teams[ctx->team].size)
CARPOOL_LACKING(int, _team_my_pe, (, shmem_team_t team), CARPOOL_OF_TEAM(me))
CARPOOL_LACKING(int, _team_n_pes, (, shmem_team_t team), CARPOOL_OF_TEAM(size))
CARPOOL_LACKING(CARPOOL_GLOBAL void *, _ptr, (, const CARPOOL_GLOBAL void *dest, int pe),
    return CARPOOL_AT(void, carpool_locate(ctx, CARPOOL_NUMBER(dest), 1, CARPOOL_TARGET, 0)))
CARPOOL_LACKING(void, _global_exit, (, int status),
    carpool_end_job(ctx, CARPOOL_ASK_EXIT, status, 0); carpool_halt())
CARPOOL_LACKING(int, _team_create_ctx, (, shmem_team_t team, long options, shmem_ctx_t *made),
    int slot = carpool_slot_of(ctx, CARPOOL_NUMBER(team));
    (void)options;
    *made = (shmem_ctx_t)(slot < 0 ? (carpool_ctx)0 : carpool_take_context(ctx, slot));
    return !*made)
/* NOLINTEND(bugprone-macro-parentheses,performance-no-int-to-ptr) */
/* clang-format on */

#endif
