/* The arithmetic of reductions: apply_TYPENAME_OPERATION(), for an `operation`. */
#pragma once

#include "shmem/routine.h"

// clang-format off
#define EACH_ORDERED(X, T, N) X(T, N, _max, a > b ? a : b) X(T, N, _min, a < b ? a : b)
#define EACH_SUM(X, T, N) X(T, N, _sum, a + b) X(T, N, _prod, (a) * b)
#define EACH_MASK(X, T, N) X(T, N, _and, (a) & b) X(T, N, _or, a | b) X(T, N, _xor, a ^ b)

#define OPERATIONS(X) \
    CARPOOL_RMA_TYPES(EACH_ORDERED, X) CARPOOL_SUM_TYPES(EACH_SUM, X) \
    CARPOOL_MASK_TYPES(EACH_MASK, X) CARPOOL_OLD_INTEGERS(EACH_MASK, X)

#define DECLARE_OPERATION(T, N, name, result) \
    void apply##N##name(void *into, const void *left, const void *right, size_t count);

OPERATIONS(DECLARE_OPERATION)
// clang-format on
