/* Waits and tests, for each type. */
#include "shmem/kernels/kernels.h"

typedef struct condition {
    const char *call;
    const void *ivars;
    size_t count;
    const int *status;
    int cmp;
    const void *values;
    size_t value_step; /* 0 if there is one value for all */
    size_t width;
    bool is_signed, waits;
} condition;

/* A number that orders as the word does. Acquire, pairs with whatever fenced or signalled it. */
static uint64_t key_of(const condition *it, const void *word) {
    uint64_t bits = card_has(word, 1) ? card_read(it->call, word, it->width)
                    : it->width == 8  ? __atomic_load_n((const uint64_t *)word, __ATOMIC_ACQUIRE)
                    : it->width == 4  ? __atomic_load_n((const uint32_t *)word, __ATOMIC_ACQUIRE)
                                      : __atomic_load_n((const uint16_t *)word, __ATOMIC_ACQUIRE);
    return bits ^ (uint64_t)it->is_signed << (8 * it->width - 1);
}

static bool compares(int cmp, uint64_t left, uint64_t right) {
    switch (cmp) {
    case SHMEM_CMP_EQ:
        return left == right;
    case SHMEM_CMP_NE:
        return left != right;
    case SHMEM_CMP_GT:
        return left > right;
    case SHMEM_CMP_GE:
        return left >= right;
    case SHMEM_CMP_LT:
        return left < right;
    default:
        return left <= right;
    }
}

static bool holds(const condition *it, size_t i) {
    return compares(it->cmp, key_of(it, (const char *)it->ivars + i * it->width),
                    key_of(it, (const char *)it->values + i * it->value_step));
}

static bool is_excluded(const condition *it, size_t i) {
    return it->status && it->status[i];
}

static void check(const condition *it) {
    if (it->cmp < SHMEM_CMP_EQ || it->cmp > SHMEM_CMP_LE)
        die(it->call, "%d is not one of the comparisons SHMEM_CMP_*", it->cmp);
    size_t size = bytes_of(it->count, it->width);
    if (size && !locate_quickly(it->ivars, size, world.me) && !card_has(it->ivars, size))
        locate(it->call, it->ivars, size, world.me);
    if (it->waits && world.networked) /* even if this wait is over already, the others' are not */
        outboxes_flush();
}

/* Gives whether to look again. */
static bool go_on(const condition *it, spin_wait *wait) {
    if (it->waits)
        spin_wait_step(wait);
    else
        spin_after_test();
    return it->waits;
}

static int all(const condition *it) {
    spin_wait wait = {0};
    check(it);
    for (size_t i = 0; i < it->count; i++)
        while (!is_excluded(it, i) && !holds(it, i))
            if (!go_on(it, &wait))
                return 0;
    return 1;
}

/* Calls begin at random places, so that every element that holds is given in the end. */
static size_t any(const condition *it) {
    static _Thread_local uint64_t random;
    random = random * 6364136223846793005 + 1;
    size_t first = it->count ? (random >> 32) % it->count : 0;
    spin_wait wait = {0};
    check(it);
    for (bool is_empty = true;;) {
        for (size_t step = 0, i = first; step < it->count;
             step++, i = i + 1 < it->count ? i + 1 : 0) {
            is_empty &= is_excluded(it, i);
            if (!is_excluded(it, i) && holds(it, i))
                return i;
        }
        if (is_empty || !go_on(it, &wait))
            return SIZE_MAX;
    }
}

static size_t some(const condition *it, size_t *indices) {
    spin_wait wait = {0};
    check(it);
    for (bool is_empty = true;;) {
        size_t found = 0;
        for (size_t i = 0; i < it->count; i++) {
            is_empty &= is_excluded(it, i);
            if (!is_excluded(it, i) && holds(it, i))
                indices[found++] = i;
        }
        if (found || is_empty || !go_on(it, &wait))
            return found;
    }
}

ROUTINE(uint64_t, shmem_signal_wait_until, (uint64_t * sig_addr, int cmp, uint64_t cmp_value)) {
    condition it = {"shmem_signal_wait_until", sig_addr,     1, .cmp = cmp,
                    .width = sizeof *sig_addr, .waits = true};
    check(&it);
    for (spin_wait wait = {0};; spin_wait_step(&wait)) {
        uint64_t value = key_of(&it, sig_addr);
        if (compares(cmp, value, cmp_value))
            return value;
    }
}

ROUTINE(uint64_t, shmem_signal_fetch, (const uint64_t *sig_addr)) {
    condition it = {"shmem_signal_fetch", sig_addr, 1, .cmp = SHMEM_CMP_EQ,
                    .width = sizeof *sig_addr};
    check(&it);
    return key_of(&it, sig_addr);
}

// clang-format off
// NOLINTBEGIN(bugprone-macro-parentheses): these take types
#define CONDITION(T, ivars, count, status, cmp, values, step, waits) \
    &(condition){call, ivars, count, status, cmp, values, step, sizeof(T), !((T)-1 > 0), waits}

#define SET(T, name, suffix, result, give, V, values, step, waits) \
    PLAIN(result, name##_all##suffix, \
          (T *ivars, size_t nelems, const int *status, int cmp, V cmp_value), \
          give all(CONDITION(T, ivars, nelems, status, cmp, values, step, waits))) \
    PLAIN(size_t, name##_any##suffix, \
          (T *ivars, size_t nelems, const int *status, int cmp, V cmp_value), \
          return any(CONDITION(T, ivars, nelems, status, cmp, values, step, waits))) \
    PLAIN(size_t, name##_some##suffix, \
          (T *ivars, size_t nelems, size_t *indices, const int *status, int cmp, V cmp_value), \
          return some(CONDITION(T, ivars, nelems, status, cmp, values, step, waits), indices))

#define FAMILY(T, name, result, give, waits) \
    PLAIN(result, name, (T *ivar, int cmp, T cmp_value), \
          give all(CONDITION(T, ivar, 1, NULL, cmp, &cmp_value, 0, waits))) \
    SET(T, name, , result, give, T, &cmp_value, 0, waits) \
    SET(T, name, _vector, result, give, const T *, cmp_value, sizeof(T), waits)

#define TYPED(unused, T, N) \
    FAMILY(T, N##_wait_until, void, , true) FAMILY(T, N##_test, int, return, false)

#define OLD(unused, T, N) \
    PLAIN(void, N##_wait, (T *ivar, T cmp_value), \
          all(CONDITION(T, ivar, 1, NULL, SHMEM_CMP_NE, &cmp_value, 0, true)))

CARPOOL_WAIT_TYPES(TYPED, )
CARPOOL_OLD_INTEGERS(OLD, )
SYNONYM(shmem_wait, shmem_long_wait)
SYNONYM(shmem_wait_until, shmem_long_wait_until)
// NOLINTEND(bugprone-macro-parentheses)
// clang-format on
