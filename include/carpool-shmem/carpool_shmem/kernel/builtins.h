/* The body of carpool_change(), for a layer whose compiler has GCC's atomics. */
#ifndef CARPOOL_SHMEM_KERNEL_BUILTINS_H
#define CARPOOL_SHMEM_KERNEL_BUILTINS_H

/* NOLINTBEGIN(bugprone-macro-parentheses,performance-no-int-to-ptr): a type */
#define CARPOOL_CHANGE_BY_BUILTINS(T)                                                              \
    CARPOOL_GLOBAL T *word = (CARPOOL_GLOBAL T *)address;                                          \
    T seen = (T)compare;                                                                           \
    switch (operation) {                                                                           \
    case CARPOOL_DO_ADD:                                                                           \
        return __atomic_fetch_add(word, (T)value, __ATOMIC_ACQ_REL);                               \
    case CARPOOL_DO_SWAP:                                                                          \
        return __atomic_exchange_n(word, (T)value, __ATOMIC_ACQ_REL);                              \
    case CARPOOL_DO_COMPARE_SWAP:                                                                  \
        __atomic_compare_exchange_n(word, &seen, (T)value, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE); \
        return seen;                                                                               \
    case CARPOOL_DO_AND:                                                                           \
        return __atomic_fetch_and(word, (T)value, __ATOMIC_ACQ_REL);                               \
    case CARPOOL_DO_OR:                                                                            \
        return __atomic_fetch_or(word, (T)value, __ATOMIC_ACQ_REL);                                \
    case CARPOOL_DO_XOR:                                                                           \
        return __atomic_fetch_xor(word, (T)value, __ATOMIC_ACQ_REL);                               \
    default:                                                                                       \
        return __atomic_load_n(word, __ATOMIC_ACQUIRE);                                            \
    }
/* NOLINTEND(bugprone-macro-parentheses,performance-no-int-to-ptr) */

#endif
