/* This file is built to be vectorised, and with integers that wrap. */
#include "shmem/collectives/operations.h"

// clang-format off
// NOLINTBEGIN(bugprone-macro-parentheses): a type
#define DEFINE_OPERATION(T, N, name, result) \
    void apply##N##name(void *into, const void *left, const void *right, size_t count) { \
        for (size_t i = 0; i < count; i++) { \
            T a = ((const T *)left)[i], b = ((const T *)right)[i]; \
            ((T *)into)[i] = (T)(result); \
        } \
    }
// NOLINTEND(bugprone-macro-parentheses)

OPERATIONS(DEFINE_OPERATION)
// clang-format on
