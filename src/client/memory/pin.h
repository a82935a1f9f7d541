/* A pin is a use of pool memory by its address, which keeps that memory alive. This is all that
 * transfers see of the client's memory. */
#pragma once

#include "base/page_set.h"
#include "base/wait.h"
#include "device/device.h"
#include "protocol/daemon_protocol.h"

typedef struct pin {
    /* The caller fills these in. */
    const char *address;
    uint64_t size;
    bool for_peers; /* they may map it, so its extent is never reused */
    /* If it needs the very pages, what to call it in an error. Then the memory cannot sleep. */
    char purpose[NAME_CAPACITY + 64];

    /* pin_take() fills these in. */
    const device *device; /* NULL if the range is not pool memory */
    carpool_access access;
    carpool_on_sleep on_sleep;
    page_set pages; /* of an elastic buffer, from the pin's start */

    /* The rest is private. */
    struct reservation *memory;
    LIST_ENTRY(pin) link;
    const struct pin_suspender *suspender;
    bool may_sleep;
    struct pin *next_kept; /* under the group's lock */
} pin;

/* Fails if the memory is asleep. */
int pin_take(pin *pin);
void pin_release(pin *pin);

/* How a pin that needs the very pages lets them go for a sleep or a decommit. `keep` is called
 * under a lock that it must not wait under, and makes the pin last until `let_go`; the others are
 * called under the group's lock. Every `drain` is followed by a `resume`, at the wake or if the
 * sleep fails. */
typedef struct pin_suspender {
    void (*keep)(pin *);
    void (*let_go)(pin *);
    void (*drain)(pin *);
    int (*suspend)(pin *, instant deadline);
    void (*resume)(pin *, bool lost);
    int (*leave_pages)(pin *, instant deadline); /* those that have left the pin's set */
} pin_suspender;

/* Call it before an elastic buffer's pages are used. Until then, a sleep is refused. */
void pin_set_suspender(pin *pin, const pin_suspender *suspender, bool may_sleep);

/* For pool memory on the host. The first gives whether the pin covers an extent that nobody can
 * change. The second gives a new fd of the extent, and where the pin begins in it. */
bool pin_is_sealed_whole(const pin *pin);
int pin_export(const pin *pin, bool writable, int *fd, uint64_t *offset);
/* Where that fd has the bits of an elastic buffer's page set. */
uint64_t pin_page_set_offset(const pin *pin);

/* Pool memory on a card passes between processes through the daemon. */
typedef struct extent_loan {
    uint64_t extent, size, key;
    uint64_t offset; /* of the pin */
} extent_loan;

int pin_lend(const pin *pin, extent_loan *loan);
int extent_borrow(const device *card, uint64_t extent, uint64_t key, extent_handle *handle);
