/* Puts, gets, atomics and waits, untyped. A PE here is numbered as in the world. What is not mapped
 * goes to the proxy, which also reports any address that is not symmetric. */
#ifndef CARPOOL_SHMEM_KERNEL_OPERATIONS_H
#define CARPOOL_SHMEM_KERNEL_OPERATIONS_H

CARPOOL_INLINE int carpool_member(carpool_ctx ctx, int slot, int pe) {
    CARPOOL_GLOBAL carpool_world *world = CARPOOL_WORLD(ctx);
    CARPOOL_GLOBAL carpool_team *team = &world->teams[slot];
    if ((unsigned)pe >= (unsigned)team->size)
        carpool_end_job(ctx, CARPOOL_BAD_PE, pe, team->size);
    pe = team->start + pe * team->stride;
    return team->of_neighbours ? CARPOOL_AT(int, world->neighbours)[pe] : pe;
}

/* CARPOOL_ZONES if there is none. */
CARPOOL_INLINE int carpool_zone_of(carpool_ctx ctx, carpool_word address, carpool_word size) {
    CARPOOL_GLOBAL carpool_world *world = CARPOOL_WORLD(ctx);
    int zone = 0;
    for (; zone < CARPOOL_ZONES; zone++) {
        carpool_word offset = address - world->zone_start[zone], extent = world->zone_size[zone];
        if (offset < extent && size <= extent - offset)
            break;
    }
    return zone;
}

/* Whether a processor can be spared the search for a zone, since none of the PE's is mapped. */
CARPOOL_INLINE int carpool_is_far(carpool_ctx ctx, int pe) {
    if (!CARPOOL_ITEMS_TAKE_TURNS)
        return 0;
    CARPOOL_GLOBAL carpool_window *window =
        CARPOOL_AT(carpool_window, CARPOOL_WORLD(ctx)->windows) + pe;
    return !(window->data[0] | window->data[1] | window->data[2]);
}

/* 0 if it takes the proxy. */
CARPOOL_INLINE carpool_word carpool_locate(carpool_ctx ctx, carpool_word address, carpool_word size,
                                           int pe, int for_atomic) {
    CARPOOL_GLOBAL carpool_world *world = CARPOOL_WORLD(ctx);
    CARPOOL_GLOBAL carpool_window *window = CARPOOL_AT(carpool_window, world->windows) + pe;
    int zone = carpool_zone_of(ctx, address, size);
    if (zone == CARPOOL_ZONES || (for_atomic && address % size))
        return 0;
    carpool_word base = for_atomic ? window->words[zone] : window->data[zone];
    return base ? base + (address - world->zone_start[zone]) : 0;
}

CARPOOL_INLINE carpool_word carpool_bytes(carpool_word count, carpool_word width) {
    return count > ~(carpool_word)0 / width ? ~(carpool_word)0 : count * width;
}

/* The widest word of which both addresses and the size are multiples. */
CARPOOL_INLINE unsigned carpool_width_for(carpool_word a, carpool_word b, carpool_word size) {
    carpool_word bits = a | b | size | 8;
    return (unsigned)(bits & (0 - bits));
}

/* Item `rank` of `ranks` does its part. Short ones are whole words, which a waiter may be watching.
 */
CARPOOL_APART void carpool_copy(carpool_word to, carpool_word from, carpool_word size,
                                unsigned rank, unsigned ranks) {
    unsigned width = carpool_width_for(to, from, size);
    if (size <= 64)
        for (carpool_word at = (carpool_word)rank * width; at < size;
             at += (carpool_word)ranks * width)
            carpool_store(to + at, width, carpool_load(from + at, width, 0), 0);
    else if (ranks == 1 && CARPOOL_ITEMS_TAKE_TURNS)
        for (carpool_word i = 0; i < size; i++) /* which the compiler widens */
            CARPOOL_AT(char, to)[i] = CARPOOL_AT(char, from)[i];
    else if (width == 8)
        for (carpool_word i = rank; i < size / 8; i += ranks)
            CARPOOL_AT(carpool_any_64, to)[i] = CARPOOL_AT(carpool_any_64, from)[i];
    else if (width == 4)
        for (carpool_word i = rank; i < size / 4; i += ranks)
            CARPOOL_AT(carpool_any_32, to)[i] = CARPOOL_AT(carpool_any_32, from)[i];
    else
        for (carpool_word i = rank; i < size; i += ranks)
            CARPOOL_AT(char, to)[i] = CARPOOL_AT(char, from)[i];
}

CARPOOL_INLINE void carpool_put_word(carpool_ctx ctx, carpool_word dest, unsigned width,
                                     carpool_word value, int pe) {
    carpool_slot request = carpool_ask(CARPOOL_ASK_PUT, CARPOOL_BY_VALUE, pe, dest, value, width);
    if (carpool_is_far(ctx, pe)) {
        carpool_post_in_line(ctx, request);
        return;
    }
    carpool_word there = carpool_locate(ctx, dest, width, pe, 0);
    if (there)
        carpool_store(there, width, value, 0);
    else
        carpool_post(ctx, request);
}

CARPOOL_INLINE carpool_word carpool_get_word(carpool_ctx ctx, carpool_word source, unsigned width,
                                             int pe) {
    carpool_word there = carpool_locate(ctx, source, width, pe, 0);
    return there ? carpool_load(there, width, 0)
                 : carpool_post(ctx,
                                carpool_ask(CARPOOL_ASK_GET, CARPOOL_BY_VALUE | CARPOOL_WANTS_REPLY,
                                            pe, source, 0, width));
}

CARPOOL_INLINE carpool_word carpool_atomic(carpool_ctx ctx, carpool_word word, unsigned width,
                                           int operation, carpool_word value, carpool_word compare,
                                           int pe, int fetches) {
    carpool_word there = carpool_locate(ctx, word, width, pe, 1);
    if (there)
        return carpool_change(there, width, operation, value, compare);
    carpool_slot request = carpool_ask(CARPOOL_ASK_ATOMIC, fetches ? CARPOOL_WANTS_REPLY : 0, pe,
                                       word, value, compare);
    request.operation = (unsigned char)operation;
    request.width = (unsigned char)width;
    return carpool_post(ctx, request);
}

/* One item asks for a put or a get, whose `own` is an address. A signal goes with its last part.
 */
CARPOOL_APART void carpool_ask_move(carpool_ctx ctx, carpool_slot request) {
    carpool_word own = request.own, size = request.size, signal = request.signal;
    unsigned width = carpool_width_for(own, 0, size);
    int puts = request.kind == CARPOOL_ASK_PUT;
    if (carpool_is_global(own) && (!puts || size > width)) {
        carpool_post(ctx, request);
        return;
    }
    request.flags = puts ? CARPOOL_BY_VALUE : CARPOOL_BY_VALUE | CARPOOL_WANTS_REPLY;
    request.size = width;
    for (carpool_word at = 0; at < size; at += width, request.remote += width) {
        request.signal = at + width == size ? signal : 0;
        if (at && request.signal)
            carpool_settle(ctx, 0);
        request.own = puts ? carpool_load(own + at, width, 0) : 0;
        carpool_word reply = carpool_post(ctx, request);
        if (!puts)
            carpool_store(own + at, width, reply, 0);
    }
}

/* Every item of a crew calls this, and none waits for the others. */
CARPOOL_INLINE void carpool_move(carpool_ctx ctx, int kind, carpool_word remote, carpool_word own,
                                 carpool_word size, int pe, int blocks, unsigned rank,
                                 unsigned ranks) {
    if (!size || (rank && CARPOOL_ITEMS_TAKE_TURNS))
        return;
    carpool_word there = carpool_locate(ctx, remote, size, pe, 0);
    if (there)
        carpool_copy(kind == CARPOOL_ASK_PUT ? there : own, kind == CARPOOL_ASK_PUT ? own : there,
                     size, rank, CARPOOL_ITEMS_TAKE_TURNS ? 1 : ranks);
    else if (rank == 0)
        carpool_ask_move(
            ctx, carpool_ask(kind, blocks ? CARPOOL_WANTS_REPLY : 0, pe, remote, own, size));
}

/* The crew meets first, so that all its items have written the source, or are done with the dest.
 */
CARPOOL_INLINE void carpool_transfer(carpool_ctx ctx, int crew, int kind, carpool_word remote,
                                     carpool_word own, carpool_word size, int pe, int blocks) {
    carpool_meet(crew);
    if (carpool_rank(crew) == 0)
        carpool_count(ctx, kind == CARPOOL_ASK_PUT ? CARPOOL_PUTS : CARPOOL_GETS, 1);
    carpool_move(ctx, kind, remote, own, size, carpool_member(ctx, ctx->team, pe), blocks,
                 carpool_rank(crew), carpool_ranks(crew));
    carpool_meet(crew);
}

/* By one item, once the crew has copied what is mapped. If it all takes the proxy, it is one
 * request.
 */
CARPOOL_APART void carpool_signal(carpool_ctx ctx, carpool_word dest, carpool_word source,
                                  carpool_word size, carpool_word signal, carpool_word value,
                                  int sig_op, int pe, int blocks) {
    if (sig_op != SHMEM_SIGNAL_SET && sig_op != SHMEM_SIGNAL_ADD)
        carpool_end_job(ctx, CARPOOL_BAD_CHOICE, sig_op, 0);
    int operation = sig_op == SHMEM_SIGNAL_SET ? CARPOOL_DO_SWAP : CARPOOL_DO_ADD;
    carpool_count(ctx, CARPOOL_SIGNALS, 1);
    if (size && !carpool_locate(ctx, dest, size, pe, 0)) {
        carpool_slot request =
            carpool_ask(CARPOOL_ASK_PUT, blocks ? CARPOOL_WANTS_REPLY : 0, pe, dest, source, size);
        request.signal = carpool_locate(ctx, signal, 8, pe, 1) ? 0 : signal;
        request.signal_value = value;
        request.operation = (unsigned char)operation;
        carpool_ask_move(ctx, request);
        if (request.signal)
            return;
        carpool_settle(ctx, 1);
    }
    carpool_atomic(ctx, signal, 8, operation, value, 0, pe, 0);
}

CARPOOL_INLINE void carpool_put_signal(carpool_ctx ctx, int crew, carpool_word dest,
                                       carpool_word source, carpool_word size, carpool_word signal,
                                       carpool_word value, int sig_op, int pe, int blocks) {
    pe = carpool_member(ctx, ctx->team, pe);
    carpool_meet(crew);
    if (size && carpool_locate(ctx, dest, size, pe, 0))
        carpool_move(ctx, CARPOOL_ASK_PUT, dest, source, size, pe, blocks, carpool_rank(crew),
                     carpool_ranks(crew));
    carpool_meet(crew);
    if (carpool_rank(crew) == 0)
        carpool_signal(ctx, dest, source, size, signal, value, sig_op, pe, blocks);
    carpool_meet(crew);
}

CARPOOL_INLINE void carpool_complete(carpool_ctx ctx, int crew, int completes) {
    carpool_meet(crew);
    if (ctx && carpool_rank(crew) == 0) {
        carpool_count(ctx, completes ? CARPOOL_QUIETS : CARPOOL_FENCES, 1);
        carpool_settle(ctx, completes);
    }
    carpool_meet(crew);
}

/* One of this PE's own words. A card sees the host's only through the proxy. */
CARPOOL_INLINE carpool_word carpool_watch(carpool_ctx ctx, carpool_word word, unsigned width) {
    return carpool_zone_of(ctx, word, width) < CARPOOL_ZONES
               ? carpool_load(word, width, 1)
               : carpool_atomic(ctx, word, width, CARPOOL_DO_FETCH, 0, 0, CARPOOL_WORLD(ctx)->me,
                                1);
}

/* A type is its width, plus one of these. */
enum {
    CARPOOL_IS_SIGNED = 16,
    CARPOOL_IS_REAL = 32,
    CARPOOL_WIDTH = 15,
};

/* A number that orders as the integer does. */
CARPOOL_INLINE carpool_word carpool_key(int type, carpool_word bits) {
    return type & CARPOOL_IS_SIGNED ? bits ^ (carpool_word)1 << (8 * (type & CARPOOL_WIDTH) - 1)
                                    : bits;
}

CARPOOL_INLINE int carpool_compares(carpool_ctx ctx, int type, int cmp, carpool_word left,
                                    carpool_word right) {
    if (cmp < SHMEM_CMP_EQ || cmp > SHMEM_CMP_LE)
        carpool_end_job(ctx, CARPOOL_BAD_CHOICE, cmp, 0);
    if (left == right)
        return cmp == SHMEM_CMP_EQ || cmp == SHMEM_CMP_GE || cmp == SHMEM_CMP_LE;
    return cmp == SHMEM_CMP_NE || (carpool_key(type, left) > carpool_key(type, right)
                                       ? cmp == SHMEM_CMP_GT || cmp == SHMEM_CMP_GE
                                       : cmp == SHMEM_CMP_LT || cmp == SHMEM_CMP_LE);
}

CARPOOL_INLINE void carpool_begin_wait(carpool_ctx ctx, int counter) {
    if (!ctx->may_wait)
        carpool_end_job(ctx, CARPOOL_BAD_WAIT, 0, 0);
    carpool_count(ctx, counter, 1);
}

/* Gives the value that ended it. */
CARPOOL_INLINE carpool_word carpool_await(carpool_ctx ctx, carpool_word word, int type, int cmp,
                                          carpool_word value) {
    for (unsigned round = 0;; round++) {
        carpool_word seen = carpool_watch(ctx, word, type & CARPOOL_WIDTH);
        if (carpool_compares(ctx, type, cmp, seen, value) || !carpool_bide(ctx, round))
            return seen;
    }
}

enum {
    CARPOOL_ALL,
    CARPOOL_ANY,
    CARPOOL_SOME,
};

/* Compares with `value`, or if `vector` with the array there. Gives what the routine does. */
CARPOOL_APART carpool_word carpool_survey(carpool_ctx ctx, int how, int waits, carpool_word words,
                                          carpool_word count, carpool_word indices,
                                          carpool_word status, int type, int cmp,
                                          carpool_word value, int vector) {
    unsigned width = type & CARPOOL_WIDTH;
    if (waits)
        carpool_begin_wait(ctx, CARPOOL_WAITS);
    /* Where "any" begins, so that every element is given in the end. */
    carpool_word first =
        how == CARPOOL_ANY && count ? (carpool_clock() * 0x9e3779b9 >> 20) % count : 0;
    for (unsigned round = 0;; round++) {
        carpool_word considered = 0, found = 0;
        for (carpool_word step = 0; step < count; step++) {
            carpool_word i = first + step < count ? first + step : first + step - count;
            if (status && CARPOOL_AT(int, status)[i])
                continue;
            considered++;
            if (!carpool_compares(ctx, type, cmp, carpool_watch(ctx, words + i * width, width),
                                  vector ? carpool_load(value + i * width, width, 0) : value))
                continue;
            if (how == CARPOOL_ANY)
                return i;
            if (how == CARPOOL_SOME)
                CARPOOL_AT(carpool_word, indices)[found] = i;
            found++;
        }
        if (found == considered || (found && how == CARPOOL_SOME) || !waits ||
            !carpool_bide(ctx, round))
            return how == CARPOOL_ALL   ? found == considered
                   : how == CARPOOL_ANY ? ~(carpool_word)0
                                        : found;
    }
}

#endif
