#include "device/driver.h"

#include <string.h>

static int copy_all(const device *card, const copy_order *orders, size_t count) {
    void *stream = NULL;
    int status = stream_borrow(card, &stream);
    if (status < 0)
        return status;
    for (size_t i = 0; i < count && status == 0; i++)
        status = card->kind->driver->copy(orders[i].to, orders[i].from, orders[i].size, stream);
    return stream_return(card, stream, status);
}

int reach_copy(const device *card, const copy_order *orders, size_t count) {
    int status = 0;
    VISIT(card, status, copy_all(card, orders, count));
    return status;
}

static int enqueue(copy_queue *queue, const device *card, const copy_order *order) {
    int status = queue->card ? 0 : stream_borrow(card, &queue->stream);
    if (status < 0)
        return status;
    queue->card = card;
    const driver *driver = card->kind->driver;
    return order->from ? driver->copy(order->to, order->from, order->size, queue->stream)
                       : driver->zero(order->to, order->size, queue->stream);
}

int reach_enqueue(copy_queue *queue, const device *card, copy_order order) {
    int status = queue->card == card ? 0 : reach_finish(queue, 0);
    if (status == 0)
        VISIT(card, status, enqueue(queue, card, &order));
    return status;
}

int reach_mark(const copy_queue *queue, void **event) {
    return reach_event_record(queue->card, queue->stream, event);
}

int reach_finish(copy_queue *queue, int status) {
    const device *card = queue->card;
    int outcome = status;
    if (card)
        VISIT(card, outcome, stream_return(card, queue->stream, status));
    *queue = (copy_queue){0};
    return outcome;
}

static int take_pinned(const device *card, _Atomic(void *) *idle, uint64_t size, char **piece) {
    void *found = idle_take(idle);
    int status = 0;
    if (!found)
        VISIT(card, status, driver->pinned_alloc(size, &found));
    if (status == 0)
        *piece = found;
    return status;
}

static void give_pinned(const device *card, _Atomic(void *) *idle, char *piece) {
    void *left = idle_put(idle, piece);
    if (left)
        TIDY(card, driver->pinned_free(left));
}

int reach_staging_take(const device *card, char **piece) {
    return take_pinned(card, card->session->idle_pieces, STAGING_SIZE, piece);
}

void reach_staging_give(const device *card, char *piece) {
    if (piece)
        give_pinned(card, card->session->idle_pieces, piece);
}

int reach_bulk_take(const device *card, char **piece) {
    return take_pinned(card, card->session->idle_bulk, BULK_STAGING_SIZE, piece);
}

void reach_bulk_give(const device *card, char *piece) {
    if (piece)
        give_pinned(card, card->session->idle_bulk, piece);
}

int reach_check_range(const device *card, const char *address, uint64_t size) {
    int status = !size;
    if (size && card->kind->driver->kernels_reach)
        VISIT(card, status,
              driver->kernels_reach(address) && driver->kernels_reach(address + size - 1));
    if (status != 0)
        return MIN(status, 0);
    char *piece = NULL;
    status = reach_staging_take(card, &piece);
    if (status == 0)
        status = reach_copy(
            card, (copy_order[]){{piece, address, 1}, {piece + 1, address + size - 1, 1}}, 2);
    reach_staging_give(card, piece);
    if (status == 0)
        atomic_store_explicit(&card->session->has_foreign_memory, true, memory_order_relaxed);
    return status;
}

bool reach_has_peers(const device_kind *kind) {
    return kind->driver && kind->driver->reaches;
}

bool reach_is_possible(const device *from, const device *to, bool with_atomics) {
    const driver *driver = from->kind->driver;
    return from == to ||
           (from->kind == to->kind && driver->reaches && driver->reaches(from, to, with_atomics));
}

static int record(const driver *driver, void *stream, void **event) {
    int status = driver->event_create(event);
    if (status == 0 && (status = driver->event_record(*event, stream)) < 0)
        driver->event_destroy(*event);
    return status;
}

int reach_event_record(const device *card, void *stream, void **event) {
    int status = 0;
    VISIT(card, status, record(driver, stream, event));
    return status;
}

int reach_event_query(const device *card, void *event) {
    int status = 0;
    VISIT(card, status, driver->event_query(event));
    return status;
}

void reach_event_destroy(const device *card, void *event) {
    TIDY(card, driver->event_destroy(event));
}

bool reach_has_atomics(const device *card) {
    return card->kind->driver->atomic;
}

static int run_atomic(const device *card, const word_change *change, uint64_t *old) {
    void *stream = NULL;
    int status = stream_borrow(card, &stream);
    return status < 0
               ? status
               : stream_return(card, stream, card->kind->driver->atomic(card, change, old, stream));
}

int reach_atomic(const device *card, const word_change *change, uint64_t *old) {
    char *piece = NULL;
    int status = reach_staging_take(card, &piece);
    if (status == 0)
        VISIT(card, status, run_atomic(card, change, (uint64_t *)piece));
    if (status == 0 && piece)
        memcpy(old, piece, sizeof *old);
    reach_staging_give(card, piece);
    return status;
}

int reach_visit(const device *card, int (*run)(void *context), void *context) {
    int status = 0;
    if (card)
        VISIT(card, status, run(context));
    return card ? status : run(context);
}
