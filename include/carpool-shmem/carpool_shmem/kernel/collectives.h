/* Collectives. One crew of each member calls them. They sync, read what they need, and sync again.
 * They use no atomics, which a card's memory does not take from the network. */
#ifndef CARPOOL_SHMEM_KERNEL_COLLECTIVES_H
#define CARPOOL_SHMEM_KERNEL_COLLECTIVES_H

/* -1 for the invalid team, and for one that does not exist. */
CARPOOL_INLINE int carpool_slot_of(carpool_ctx ctx, carpool_word handle) {
    return handle - 1 < CARPOOL_TEAMS && CARPOOL_WORLD(ctx)->teams[handle - 1].size
               ? (int)handle - 1
               : -1;
}

CARPOOL_INLINE CARPOOL_GLOBAL carpool_area *carpool_area_of(carpool_ctx ctx, int slot) {
    return CARPOOL_AT(carpool_area, CARPOOL_WORLD(ctx)->areas +
                                        (carpool_word)slot * CARPOOL_WORLD(ctx)->area_stride);
}

/* Dissemination, by one item. Arrivals all take the default context, whose fence keeps one sync's
 * behind the last one's. */
CARPOOL_APART void carpool_sync(carpool_ctx ctx, int slot, int completes) {
    CARPOOL_GLOBAL carpool_team *team = &CARPOOL_WORLD(ctx)->teams[slot];
    CARPOOL_GLOBAL carpool_area *area = carpool_area_of(ctx, slot);
    carpool_word number = carpool_change(CARPOOL_ADDRESS(area->syncs), 8, CARPOOL_DO_ADD, 1, 0) + 1;
    carpool_settle(ctx, completes);
    ctx = &CARPOOL_WORLD(ctx)->launched[1];
    carpool_settle(ctx, 0);
    for (int step = 0; 1 << step < team->size; step++) {
        carpool_word word = CARPOOL_ADDRESS(area->arrivals[step]);
        carpool_order(0);
        carpool_put_word(ctx, word, 8, number,
                         carpool_member(ctx, slot, (team->me + (1 << step)) % team->size));
        carpool_await(ctx, word, 8, SHMEM_CMP_GE, number);
    }
}

CARPOOL_APART void carpool_enter_alone(carpool_ctx ctx, carpool_word handle, int completes,
                                       carpool_word contribution) {
    int slot = carpool_slot_of(ctx, handle);
    if (slot < 0)
        carpool_end_job(ctx, CARPOOL_BAD_TEAM, 0, 0);
    carpool_begin_wait(ctx, CARPOOL_COLLECTIVES);
    carpool_store(CARPOOL_ADDRESS(carpool_area_of(ctx, slot)->contribution), 8, contribution, 0);
    carpool_sync(ctx, slot, completes);
}

/* This alone is a sync, or with `completes` a barrier. */
CARPOOL_INLINE void carpool_enter(carpool_ctx ctx, int crew, carpool_word handle, int completes,
                                  carpool_word contribution) {
    carpool_meet(crew);
    if (carpool_rank(crew) == 0)
        carpool_enter_alone(ctx, handle, completes, contribution);
    carpool_meet(crew);
}

CARPOOL_INLINE void carpool_leave(carpool_ctx ctx, int crew, carpool_word handle) {
    carpool_meet(crew);
    if (carpool_rank(crew) == 0)
        carpool_sync(ctx, (int)handle - 1, 1);
    carpool_meet(crew);
}

enum {
    CARPOOL_BROADCAST,
    CARPOOL_FCOLLECT,
    CARPOOL_COLLECT,
    CARPOOL_ALLTOALL,
};

/* Sizes that differ may each take the proxy, so one item does all of that kind. */
CARPOOL_APART void carpool_fetch_parts(carpool_ctx ctx, int slot, int how, carpool_word dest,
                                       carpool_word source, carpool_word size, int root,
                                       unsigned rank, unsigned ranks) {
    CARPOOL_GLOBAL carpool_team *team = &CARPOOL_WORLD(ctx)->teams[slot];
    carpool_word contribution = CARPOOL_ADDRESS(carpool_area_of(ctx, slot)->contribution);
    if (rank && (how == CARPOOL_COLLECT || CARPOOL_ITEMS_TAKE_TURNS))
        return;
    if (how == CARPOOL_ALLTOALL)
        source += (carpool_word)team->me * size;
    for (int i = 0; i < (how == CARPOOL_BROADCAST ? 1 : team->size); i++, dest += size) {
        int pe = carpool_member(ctx, slot, how == CARPOOL_BROADCAST ? root : i);
        if (how == CARPOOL_COLLECT)
            size = carpool_get_word(ctx, contribution, 8, pe);
        if (dest != source || pe != CARPOOL_WORLD(ctx)->me)
            carpool_move(ctx, CARPOOL_ASK_GET, source, dest, size, pe, 0, rank,
                         how == CARPOOL_COLLECT ? 1 : ranks);
    }
}

CARPOOL_INLINE void carpool_exchange(carpool_ctx ctx, int crew, carpool_word handle, int how,
                                     carpool_word dest, carpool_word source, carpool_word size,
                                     int root) {
    carpool_enter(ctx, crew, handle, 0, size);
    carpool_fetch_parts(ctx, (int)handle - 1, how, dest, source, size, root, carpool_rank(crew),
                        carpool_ranks(crew));
    carpool_leave(ctx, crew, handle);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): a type */
#define CARPOOL_COMBINE_REALS(T)                                                                   \
    union {                                                                                        \
        carpool_word bits;                                                                         \
        T value;                                                                                   \
    } x = {a}, y = {b};                                                                            \
    x.value = operation == CARPOOL_DO_ADD                            ? x.value + y.value           \
              : operation == CARPOOL_DO_MULTIPLY                     ? x.value * y.value           \
              : (x.value > y.value) == (operation == CARPOOL_DO_MAX) ? x.value                     \
                                                                     : y.value;                    \
    return x.bits
/* NOLINTEND(bugprone-macro-parentheses) */

/* Bits above the type's width may be left in the result. */
CARPOOL_INLINE carpool_word carpool_combine(int type, int operation, carpool_word a,
                                            carpool_word b) {
    if (type == (CARPOOL_IS_REAL | 4)) {
        CARPOOL_COMBINE_REALS(float);
    }
#if CARPOOL_HAS_DOUBLE
    if (type == (CARPOOL_IS_REAL | 8)) {
        CARPOOL_COMBINE_REALS(double);
    }
#endif
    if (operation == CARPOOL_DO_MAX || operation == CARPOOL_DO_MIN)
        return (carpool_key(type, a) > carpool_key(type, b)) == (operation == CARPOOL_DO_MAX) ? a
                                                                                              : b;
    return operation == CARPOOL_DO_ADD   ? a + b
           : operation == CARPOOL_DO_AND ? a & b
           : operation == CARPOOL_DO_OR  ? a | b
           : operation == CARPOOL_DO_XOR ? a ^ b
                                         : a * b;
}

/* One item, a block at a time. */
CARPOOL_APART void carpool_reduce_by_proxy(carpool_ctx ctx, int slot, carpool_word dest,
                                           carpool_word source, carpool_word size, int type,
                                           int operation) {
    CARPOOL_GLOBAL carpool_area *area = carpool_area_of(ctx, slot);
    carpool_word sum = CARPOOL_ADDRESS(area->sum), theirs = CARPOOL_ADDRESS(area->theirs);
    int members = CARPOOL_WORLD(ctx)->teams[slot].size;
    unsigned width = type & CARPOOL_WIDTH;
    for (carpool_word start = 0; start < size; start += CARPOOL_SCRATCH) {
        carpool_word length = size - start < CARPOOL_SCRATCH ? size - start : CARPOOL_SCRATCH;
        for (int i = 0; i < members; i++) {
            carpool_move(ctx, CARPOOL_ASK_GET, source + start, i ? theirs : sum, length,
                         carpool_member(ctx, slot, i), 1, 0, 1);
            for (carpool_word at = 0; i && at < length; at += width)
                carpool_store(sum + at, width,
                              carpool_combine(type, operation, carpool_load(sum + at, width, 0),
                                              carpool_load(theirs + at, width, 0)),
                              0);
        }
        for (int i = 0; i < members; i++)
            carpool_move(ctx, CARPOOL_ASK_PUT, dest + start, sum, length,
                         carpool_member(ctx, slot, i), 0, 0, 1);
        carpool_settle(ctx, 1);
    }
}

/* Each member combines one slice and writes it to all, so the arrays may be the same. */
CARPOOL_APART void carpool_reduce_slice(carpool_ctx ctx, int slot, carpool_word dest,
                                        carpool_word source, carpool_word count, int type,
                                        int operation, unsigned rank, unsigned ranks) {
    CARPOOL_GLOBAL carpool_team *team = &CARPOOL_WORLD(ctx)->teams[slot];
    unsigned width = type & CARPOOL_WIDTH;
    carpool_word each = count / (carpool_word)team->size + 1, first = each * (carpool_word)team->me;
    if (first >= count || (rank && CARPOOL_ITEMS_TAKE_TURNS))
        return;
    carpool_word size = carpool_bytes(count - first < each ? count - first : each, width);
    dest += first * width;
    source += first * width;
    for (int i = 0; i < team->size; i++) {
        int pe = carpool_member(ctx, slot, i);
        if (carpool_locate(ctx, source, size, pe, 0) && carpool_locate(ctx, dest, size, pe, 0))
            continue;
        if (rank == 0)
            carpool_reduce_by_proxy(ctx, slot, dest, source, size, type, operation);
        return;
    }
    carpool_word step = (carpool_word)(CARPOOL_ITEMS_TAKE_TURNS ? 1 : ranks) * width;
    for (carpool_word at = (carpool_word)rank * width; at < size; at += step) {
        carpool_word sum = 0;
        for (int i = 0; i < team->size; i++) {
            carpool_word next =
                carpool_get_word(ctx, source + at, width, carpool_member(ctx, slot, i));
            sum = i ? carpool_combine(type, operation, sum, next) : next;
        }
        for (int i = 0; i < team->size; i++)
            carpool_put_word(ctx, dest + at, width, sum, carpool_member(ctx, slot, i));
    }
}

CARPOOL_INLINE void carpool_reduce(carpool_ctx ctx, int crew, carpool_word handle,
                                   carpool_word dest, carpool_word source, carpool_word count,
                                   int type, int operation) {
    carpool_enter(ctx, crew, handle, 0, 0);
    carpool_reduce_slice(ctx, (int)handle - 1, dest, source, count, type, operation,
                         carpool_rank(crew), carpool_ranks(crew));
    carpool_leave(ctx, crew, handle);
}

#endif
