/* A gate tells a region's owner when copies have stopped. It is one word, which two processes may
 * share, and nobody ever blocks while changing it.
 *
 * A request takes a ticket when it is posted, and shows it around each copy. A fence outdates all
 * tickets, and then waits for the copies that were inside. Zero is an open gate. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* From the top: the ticket (32 bits), copies inside with an outdated ticket (16), others (16). */
typedef struct gate {
    _Atomic uint64_t word;
} gate;

/* The low bits of a ticket count fences. These say why the gate has closed for good. */
#define TICKET_DEREGISTERED ((uint32_t)1 << 31)
#define TICKET_DISCONNECTED ((uint32_t)1 << 30)
#define TICKET_CLOSED (TICKET_DEREGISTERED | TICKET_DISCONNECTED)
/* Only the owner sets and clears this one, and only once the gate is drained does it clear it. */
#define TICKET_SUSPENDED ((uint32_t)1 << 29)
#define TICKET_COUNT (TICKET_SUSPENDED - 1)

/* Every access both acquires and releases, as far as its kind allows: so a copy is ordered after
 * the fence whose ticket it holds, and before any gate_is_drained() that misses it. */
static inline uint64_t gate_read(const gate *gate) {
    return atomic_load_explicit(&gate->word, memory_order_acquire);
}

static inline bool gate_swap(gate *gate, uint64_t *seen, uint64_t next) {
    return atomic_compare_exchange_weak_explicit(&gate->word, seen, next, memory_order_acq_rel,
                                                 memory_order_acquire);
}

static inline uint32_t gate_ticket(const gate *gate) {
    return (uint32_t)(gate_read(gate) >> 32);
}

static inline bool gate_enter(gate *gate, uint32_t ticket) {
    uint64_t seen = gate_read(gate);
    while (seen >> 32 == ticket && ticket <= TICKET_COUNT)
        if (gate_swap(gate, &seen, seen + 1))
            return true;
    return false;
}

static inline void gate_leave(gate *gate, uint32_t ticket) {
    uint64_t seen = gate_read(gate);
    while (!gate_swap(gate, &seen, seen - (seen >> 32 == ticket ? 1 : 1 << 16)))
        continue;
}

/* Makes `ticket`, which must be new, the valid one. A closed gate stays as it is. */
static inline void gate_set_ticket(gate *gate, uint32_t ticket) {
    uint64_t seen = gate_read(gate);
    while (!(seen >> 32 & TICKET_CLOSED) && seen >> 32 != ticket) {
        uint64_t inside = (seen + (seen >> 16)) & 0xffff;
        if (gate_swap(gate, &seen, (uint64_t)ticket << 32 | inside << 16))
            return;
    }
}

/* Only the region's owner fences, one thread at a time. */
static inline void gate_fence(gate *gate, bool suspend) {
    uint32_t ticket = gate_ticket(gate) | (suspend ? TICKET_SUSPENDED : 0);
    gate_set_ticket(gate, (ticket & TICKET_SUSPENDED) | ((ticket + 1) & TICKET_COUNT));
}

static inline bool gate_is_drained(const gate *gate) {
    return (gate_read(gate) >> 16 & 0xffff) == 0;
}

/* A gate that two processes share is followed by another, for an elastic buffer. A copy enters it
 * with whatever ticket it has, and only then looks whether its pages are committed. So the owner
 * can wait for the copies that saw a page before it left the set, and cancels no other. */
static inline gate *page_gate_after(gate *shared) {
    return shared + 1;
}

static inline uint32_t page_gate_enter(gate *gate) {
    uint64_t seen = gate_read(gate);
    while (!gate_swap(gate, &seen, seen + 1))
        continue;
    return (uint32_t)(seen >> 32);
}
