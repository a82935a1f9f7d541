/* The kernel's side of the rings. Like the files after it, this is written once for every language,
 * over a layer that supplies:
 *
 *   CARPOOL_INLINE, CARPOOL_APART    how to declare a function that is inlined, or not
 *   CARPOOL_GLOBAL                   the address space of memory that the host can reach
 *   carpool_load(), carpool_store()  of a whole word, in order or not
 *   carpool_change()                 an atomic operation, which is ordered
 *   carpool_order()                  a fence, of stores or of everything
 *   carpool_rest(), carpool_halt()   one round of a wait; and the end of a kernel that cannot go on
 *   carpool_clock()                  ticks, for the statistics
 *   carpool_rank(), carpool_ranks(), carpool_meet()    for a crew: an item, a warp or a work-group
 *   carpool_is_global()              whether the host can reach an address
 *   carpool_prefetch()               a hint that memory will be written
 *   carpool_draw_solo()              draws a ticket without an atomic, if the lane is solo
 *   CARPOOL_ITEMS_TAKE_TURNS         whether a crew's items run one after another
 */
#ifndef CARPOOL_SHMEM_KERNEL_RING_H
#define CARPOOL_SHMEM_KERNEL_RING_H

/* NOLINTBEGIN(bugprone-macro-parentheses,performance-no-int-to-ptr) */
#define CARPOOL_AT(type, address) ((CARPOOL_GLOBAL type *)(address))
#define CARPOOL_ADDRESS(object) ((carpool_word) & (object))
#define CARPOOL_WORLD(ctx) CARPOOL_AT(carpool_world, (ctx)->world)
#define CARPOOL_LANE(ctx) CARPOOL_AT(carpool_lane, (ctx)->lane)
/* NOLINTEND(bugprone-macro-parentheses,performance-no-int-to-ptr) */

typedef CARPOOL_GLOBAL carpool_context *carpool_ctx;

CARPOOL_INLINE int carpool_is_measuring(carpool_ctx ctx) {
    return carpool_load(CARPOOL_ADDRESS(CARPOOL_WORLD(ctx)->measuring), 8, 0) != 0;
}

CARPOOL_INLINE void carpool_count(carpool_ctx ctx, int counter, carpool_word amount) {
    if (carpool_is_measuring(ctx))
        carpool_change(CARPOOL_ADDRESS(CARPOOL_WORLD(ctx)->counters[counter]), 8, CARPOOL_DO_ADD,
                       amount, 0);
}

/* 0 unless it is measuring, even on a device without a clock. */
CARPOOL_INLINE carpool_word carpool_start_timing(carpool_ctx ctx) {
    return carpool_is_measuring(ctx) ? carpool_clock() | 1 : 0;
}

/* Charges the time since `since`, and gives the next start. */
CARPOOL_INLINE carpool_word carpool_charge(carpool_ctx ctx, int counter, carpool_word since) {
    if (!since)
        return 0;
    carpool_word now = carpool_clock() | 1;
    carpool_count(ctx, counter, now > since ? now - since : 0);
    return now;
}

/* One round of any wait. False once the job has failed, which ends the wait. */
CARPOOL_INLINE int carpool_bide(carpool_ctx ctx, unsigned round) {
    carpool_rest(round);
    return round % 256 != 255 || !carpool_load(CARPOOL_WORLD(ctx)->failed, 8, 0);
}

CARPOOL_INLINE int carpool_is_free(CARPOOL_GLOBAL carpool_lane *lane, carpool_word ticket) {
    if (ticket < carpool_load(CARPOOL_ADDRESS(lane->freed), 8, 1) + CARPOOL_RING_SLOTS)
        return 1;
    carpool_word freed =
        carpool_load(CARPOOL_ADDRESS(CARPOOL_AT(carpool_ring, lane->ring)->freed), 8, 1);
    carpool_store(CARPOOL_ADDRESS(lane->freed), 8, freed, 1);
    return ticket < freed + CARPOOL_RING_SLOTS;
}

CARPOOL_INLINE carpool_word carpool_draw_ticket(CARPOOL_GLOBAL carpool_lane *lane) {
    carpool_word ticket = 0;
    if (!carpool_draw_solo(lane, &ticket))
        ticket = carpool_change(CARPOOL_ADDRESS(lane->ticket), 8, CARPOOL_DO_ADD, 1, 0);
    carpool_prefetch(CARPOOL_AT(carpool_ring, lane->ring)->slots +
                     (ticket + 16) % CARPOOL_RING_SLOTS);
    return ticket;
}

CARPOOL_INLINE CARPOOL_GLOBAL carpool_slot *carpool_slot_for(CARPOOL_GLOBAL carpool_lane *lane,
                                                             carpool_word ticket) {
    return CARPOOL_AT(carpool_ring, lane->ring)->slots + ticket % CARPOOL_RING_SLOTS;
}

CARPOOL_INLINE void carpool_fill(CARPOOL_GLOBAL carpool_slot *slot, carpool_word what,
                                 carpool_word remote, carpool_word own, carpool_word size,
                                 carpool_word signal, carpool_word signal_value) {
    *CARPOOL_AT(carpool_any_64, CARPOOL_ADDRESS(slot->kind)) = what;
    slot->remote = remote;
    slot->own = own;
    slot->size = size;
    slot->signal = signal;
    slot->signal_value = signal_value;
}

/* The request comes as words, which stay in registers. The slot is filled inside the loop, since
 * lanes that run in step would otherwise hold their slots until all of them had one. */
CARPOOL_APART carpool_word carpool_post_words(carpool_ctx ctx, carpool_word what,
                                              carpool_word remote, carpool_word own,
                                              carpool_word size, carpool_word signal,
                                              carpool_word signal_value) {
    CARPOOL_GLOBAL carpool_lane *lane = CARPOOL_LANE(ctx);
    carpool_word reply = 0, kind = what & 255, since = carpool_start_timing(ctx);
    carpool_word ticket = carpool_draw_ticket(lane);
    CARPOOL_GLOBAL carpool_slot *slot = carpool_slot_for(lane, ticket);
    carpool_word sequence = CARPOOL_ADDRESS(slot->sequence);
    for (unsigned round = 0, awaits = 0, done = 0; !done; round++) {
        if (awaits ? carpool_load(sequence, 8, 1) != ticket + 2 : !carpool_is_free(lane, ticket)) {
            done = !carpool_bide(ctx, round);
        } else if (!awaits) {
            since = carpool_charge(ctx, CARPOOL_SLOT_TIME, since);
            carpool_fill(slot, what, remote, own, size, signal, signal_value);
            since = carpool_charge(ctx, CARPOOL_PACKING_TIME, since);
            carpool_store(sequence, 8, ticket + 1, 1);
            since = carpool_charge(ctx, CARPOOL_FENCING_TIME, since);
            awaits = what >> 8 & CARPOOL_WANTS_REPLY;
            done = !awaits;
        } else {
            reply = slot->reply;
            carpool_store(sequence, 8, ticket + 3, 1);
            carpool_charge(ctx, CARPOOL_HOST_TIME, since);
            done = 1;
        }
    }
    if (since)
        carpool_count(ctx, CARPOOL_REQUESTS, 1);
    if (kind == CARPOOL_ASK_QUIET)
        carpool_store(CARPOOL_ADDRESS(lane->completed), 8, ticket + 1, 1);
    if (kind == CARPOOL_ASK_FENCE || kind == CARPOOL_ASK_QUIET)
        carpool_store(CARPOOL_ADDRESS(lane->fenced), 8, ticket + 1, 1);
    return reply;
}

CARPOOL_INLINE carpool_word carpool_first_word(carpool_slot request) {
    return request.kind | request.flags << 8 | request.operation << 16 | request.width << 24 |
           (carpool_word)(unsigned)request.pe << 32;
}

/* Gives the reply, if the request wants one. */
CARPOOL_INLINE carpool_word carpool_post(carpool_ctx ctx, carpool_slot request) {
    if (request.kind <= CARPOOL_ASK_ATOMIC) {
        CARPOOL_GLOBAL carpool_window *window =
            CARPOOL_AT(carpool_window, CARPOOL_WORLD(ctx)->windows) + request.pe;
        if (window->data[0] | window->words[0])
            carpool_store(CARPOOL_ADDRESS(CARPOOL_LANE(ctx)->mixed), 8, 1, 0);
    }
    return carpool_post_words(ctx, carpool_first_word(request), request.remote, request.own,
                              request.size, request.signal, request.signal_value);
}

/* False if the job has failed. */
CARPOOL_APART int carpool_await_slot(carpool_ctx ctx, carpool_word ticket) {
    for (unsigned round = 0; !carpool_is_free(CARPOOL_LANE(ctx), ticket); round++)
        if (!carpool_bide(ctx, round))
            return 0;
    return 1;
}

/* For a processor's put to a PE that is not mapped. Its cost is the count of its instructions, and
 * no item waits for another that runs in step with it. */
CARPOOL_INLINE void carpool_post_in_line(carpool_ctx ctx, carpool_slot request) {
    if (carpool_is_measuring(ctx)) {
        carpool_post(ctx, request);
        return;
    }
    CARPOOL_GLOBAL carpool_lane *lane = CARPOOL_LANE(ctx);
    carpool_word what = carpool_first_word(request), ticket = carpool_draw_ticket(lane);
    if (ticket >= carpool_load(CARPOOL_ADDRESS(lane->freed), 8, 1) + CARPOOL_RING_SLOTS &&
        !carpool_await_slot(ctx, ticket))
        return;
    CARPOOL_GLOBAL carpool_slot *slot = carpool_slot_for(lane, ticket);
    carpool_fill(slot, what, request.remote, request.own, request.size, 0, 0);
    carpool_store(CARPOOL_ADDRESS(slot->sequence), 8, ticket + 1, 1);
}

CARPOOL_INLINE carpool_slot carpool_ask(int kind, int flags, int pe, carpool_word remote,
                                        carpool_word own, carpool_word size) {
    carpool_slot request = {
        0, (unsigned char)kind, (unsigned char)flags, 0, 0, pe, remote, own, size, 0, 0, 0};
    return request;
}

/* Has the host end the job, and does not return. */
CARPOOL_APART void carpool_end_job(carpool_ctx ctx, int kind, int number, int limit) {
    carpool_post(ctx, carpool_ask(kind, CARPOOL_WANTS_REPLY, number, 0, 0, (carpool_word)limit));
    carpool_halt();
}

/* A fence, or with `completes` a quiet. The ring is left alone if nothing has gone through it
 * since.
 */
CARPOOL_INLINE void carpool_settle(carpool_ctx ctx, int completes) {
    CARPOOL_GLOBAL carpool_lane *lane = CARPOOL_LANE(ctx);
    carpool_word since = carpool_start_timing(ctx);
    carpool_order(completes);
    carpool_charge(ctx, CARPOOL_FENCING_TIME, since);
    completes |= carpool_load(CARPOOL_ADDRESS(lane->mixed), 8, 0) != 0;
    carpool_word mark =
        completes ? CARPOOL_ADDRESS(lane->completed) : CARPOOL_ADDRESS(lane->fenced);
    if (carpool_load(CARPOOL_ADDRESS(lane->ticket), 8, 0) != carpool_load(mark, 8, 1))
        carpool_post(ctx, carpool_ask(completes ? CARPOOL_ASK_QUIET : CARPOOL_ASK_FENCE,
                                      completes ? CARPOOL_WANTS_REPLY : 0, 0, 0, 0, 0));
}

/* 0 if the pool has none left. */
CARPOOL_APART carpool_ctx carpool_take_context(carpool_ctx ctx, int team) {
    CARPOOL_GLOBAL carpool_world *world = CARPOOL_WORLD(ctx);
    for (int i = 0; i < CARPOOL_POOLED_CONTEXTS; i++) {
        carpool_word bit = (carpool_word)1 << i;
        if (carpool_change(CARPOOL_ADDRESS(world->taken), 8, CARPOOL_DO_OR, bit, 0) & bit)
            continue;
        world->pooled[i].team = team;
        world->pooled[i].may_wait = ctx->may_wait;
        return &world->pooled[i];
    }
    return 0;
}

CARPOOL_APART void carpool_return_context(carpool_ctx ctx) {
    CARPOOL_GLOBAL carpool_world *world = CARPOOL_WORLD(ctx);
    carpool_settle(ctx, 1);
    if (ctx >= world->pooled)
        carpool_change(CARPOOL_ADDRESS(world->taken), 8, CARPOOL_DO_AND,
                       ~((carpool_word)1 << (ctx - world->pooled)), 0);
}

#endif
