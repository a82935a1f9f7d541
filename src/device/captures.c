#include "device/captures.h"

#include "device/driver.h"

/* The slots are relaxed: they publish nothing but a handle of the program's. */
void captures_note(const device *card, void *stream) {
    for (size_t i = 0; card->kind->driver && card->kind->driver->is_capturing && i < IDLE_LIMIT;
         i++)
        if (atomic_compare_exchange_strong_explicit(&card->session->captures[i], &(void *){NULL},
                                                    stream, memory_order_relaxed,
                                                    memory_order_relaxed))
            return;
}

/* It forgets the streams whose captures have ended. */
static bool has_capture(const device *card) {
    bool any = false;
    for (size_t i = 0; i < IDLE_LIMIT; i++) {
        _Atomic(void *) *slot = &card->session->captures[i];
        void *stream = atomic_load_explicit(slot, memory_order_relaxed);
        int is_capturing = 0;
        if (stream)
            VISIT(card, is_capturing, driver->is_capturing(stream));
        any |= is_capturing > 0;
        if (stream && is_capturing <= 0)
            atomic_compare_exchange_strong_explicit(slot, &stream, NULL, memory_order_relaxed,
                                                    memory_order_relaxed);
    }
    return any;
}

bool captures_involve(const device *device) {
    if (!device->kind->driver)
        return false;
    bool any = has_capture(device);
    for (uint32_t left = card_peers(device); left; left &= left - 1)
        any |= has_capture(card_sibling(device, left));
    return any;
}
