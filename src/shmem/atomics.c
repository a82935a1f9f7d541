/* Atomics, for each type. A value of any type travels as its bits. */
#include "shmem/context.h"

typedef enum reply {
    NO_REPLY,
    REPLY_NOW,
    REPLY_LATER,
} reply;

__attribute__((noinline)) static uint64_t slowly(const char *call, shmem_ctx_t ctx,
                                                 const word_change *change, int pe, reply reply,
                                                 void *fetch) {
    uint64_t old = 0;
    change_word(call, ctx, change, reply == REPLY_NOW ? &old : fetch, pe, reply == REPLY_NOW);
    return old;
}

/* With constants for all but the word and the values, this is a few instructions. */
__attribute__((always_inline)) static inline uint64_t
perform(const char *call, shmem_ctx_t ctx, carpool_operation operation, const void *word,
        unsigned width, uint64_t value, uint64_t compare, int pe, reply reply, void *fetch) {
    void *there = reach_quickly(ctx, word, width, pe);
    if (!there || (uintptr_t)there % width)
        return slowly(call, ctx, &(word_change){(void *)word, operation, width, value, compare}, pe,
                      reply, fetch);
    uint64_t old = word_apply(&(word_change){there, operation, width, value, compare});
    if (reply == REPLY_LATER)
        memcpy(fetch, &old, width);
    return old;
}

// clang-format off
// NOLINTBEGIN(bugprone-macro-parentheses): these take types
#define PUN(T) union { uint64_t bits; T value; }
#define CONVERSIONS(unused, T, N) \
    static inline uint64_t bits_of##N(T value) { \
        PUN(T) both = {0}; \
        both.value = value; \
        return both.bits; \
    } \
    static inline T value_as##N(uint64_t bits) { return (PUN(T)){bits}.value; }

#define PERFORM(T, N, operation, value, cond, reply, fetch) \
    perform(call, ctx, operation, dest, sizeof(T), bits_of##N(value), bits_of##N(cond), pe, reply, \
            fetch)

/* The parameters after `dest` come last, with their commas. */
#define FETCHING(name, T, N, Dest, operation, value, cond, ...) \
    WITH_CONTEXT(T, name, (Dest dest, __VA_ARGS__), \
                 return value_as##N(PERFORM(T, N, operation, value, cond, REPLY_NOW, NULL))) \
    WITH_CONTEXT(void, name##_nbi, (T *fetch, Dest dest, __VA_ARGS__), \
                 PERFORM(T, N, operation, value, cond, REPLY_LATER, fetch))

#define UPDATE(plain, fetching, T, N, operation, value, ...) \
    WITH_CONTEXT(void, plain, (T *dest, __VA_ARGS__), \
                 PERFORM(T, N, operation, value, 0, NO_REPLY, NULL)) \
    FETCHING(fetching, T, N, T *, operation, value, 0, __VA_ARGS__)

#define STANDARD(unused, T, N) \
    UPDATE(N##_atomic_add, N##_atomic_fetch_add, T, N, CARPOOL_ADD, value, T value, int pe) \
    UPDATE(N##_atomic_inc, N##_atomic_fetch_inc, T, N, CARPOOL_ADD, 1, int pe) \
    FETCHING(N##_atomic_compare_swap, T, N, T *, CARPOOL_COMPARE_SWAP, value, cond, T cond, \
             T value, int pe)

#define EXTENDED(unused, T, N) \
    UPDATE(N##_atomic_set, N##_atomic_swap, T, N, CARPOOL_SWAP, value, T value, int pe) \
    FETCHING(N##_atomic_fetch, T, N, const T *, CARPOOL_FETCH, 0, 0, int pe)

#define BITWISE(unused, T, N) \
    UPDATE(N##_atomic_and, N##_atomic_fetch_and, T, N, CARPOOL_AND, value, T value, int pe) \
    UPDATE(N##_atomic_or, N##_atomic_fetch_or, T, N, CARPOOL_OR, value, T value, int pe) \
    UPDATE(N##_atomic_xor, N##_atomic_fetch_xor, T, N, CARPOOL_XOR, value, T value, int pe)

#define OLD_STANDARD(unused, T, N) \
    SYNONYM(shmem##N##_cswap, shmem##N##_atomic_compare_swap) \
    SYNONYM(shmem##N##_fadd, shmem##N##_atomic_fetch_add) \
    SYNONYM(shmem##N##_add, shmem##N##_atomic_add) \
    SYNONYM(shmem##N##_finc, shmem##N##_atomic_fetch_inc) \
    SYNONYM(shmem##N##_inc, shmem##N##_atomic_inc)

#define OLD_EXTENDED(unused, T, N) \
    SYNONYM(shmem##N##_swap, shmem##N##_atomic_swap) \
    SYNONYM(shmem##N##_set, shmem##N##_atomic_set) \
    SYNONYM(shmem##N##_fetch, shmem##N##_atomic_fetch)

CARPOOL_EXTENDED_TYPES(CONVERSIONS, )
CARPOOL_AMO_TYPES(STANDARD, )
CARPOOL_EXTENDED_TYPES(EXTENDED, )
CARPOOL_BITWISE_TYPES(BITWISE, )
CARPOOL_SIGNED(OLD_STANDARD, )
CARPOOL_OLD_EXTENDED(OLD_EXTENDED, )
SYNONYM(shmem_swap, shmem_long_atomic_swap)
// NOLINTEND(bugprone-macro-parentheses)
// clang-format on
