/* An atomic operation on a word. */
#pragma once

#include <carpool.h>
#include <stdatomic.h>

typedef struct word_change {
    void *word;
    carpool_operation operation;
    unsigned width; /* 4 or 8 */
    uint64_t value, compare;
} word_change;

// NOLINTBEGIN(bugprone-macro-parentheses): a type
#define DEFINE_APPLY(name, type)                                                                   \
    static inline uint64_t name(const word_change *change) {                                       \
        _Atomic type *word = change->word;                                                         \
        type value = (type)change->value, seen = (type)change->compare;                            \
        switch (change->operation) {                                                               \
        case CARPOOL_ADD:                                                                          \
            return atomic_fetch_add(word, value);                                                  \
        case CARPOOL_SWAP:                                                                         \
            return atomic_exchange(word, value);                                                   \
        case CARPOOL_COMPARE_SWAP:                                                                 \
            atomic_compare_exchange_strong(word, &seen, value);                                    \
            return seen;                                                                           \
        case CARPOOL_AND:                                                                          \
            return atomic_fetch_and(word, value);                                                  \
        case CARPOOL_OR:                                                                           \
            return atomic_fetch_or(word, value);                                                   \
        case CARPOOL_XOR:                                                                          \
            return atomic_fetch_xor(word, value);                                                  \
        default:                                                                                   \
            return atomic_load(word);                                                              \
        }                                                                                          \
    }
// NOLINTEND(bugprone-macro-parentheses)

DEFINE_APPLY(word_apply_32, uint32_t)
DEFINE_APPLY(word_apply_64, uint64_t)

/* On the host. Gives the old value. It is sequentially consistent, so that a signal follows its
 * bytes. */
static inline uint64_t word_apply(const word_change *change) {
    return change->width == sizeof(uint32_t) ? word_apply_32(change) : word_apply_64(change);
}
