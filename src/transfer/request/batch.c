#include "transfer/request/batch.h"

#include <stdlib.h>

/* A fence or a cancel waits for one batch: some hundreds of microseconds within a card. */
#define BATCH_BYTES (256 * MIB)
#define BATCH_ORDERS 8192
#define BATCH_LAYERS 256 /* they may all enter one gate, which counts to 65535 */

/* The card on which both sides of the request's next bytes are mapped, or NULL. */
static const device *next_card(const carpool_request *request) {
    const layer *layer = &request->layers[request->next.layer];
    return request_has_bytes_left(request) && layer->remote->transport->maps &&
                   layer->local->card == layer->remote->card
               ? layer->local->card
               : NULL;
}

uint64_t batch_estimate(const carpool_request *request) {
    if (!next_card(request))
        return 0;
    return 1 + MAX(request->size / BATCH_BYTES,
                   request->item_count * request->layer_count / BATCH_ORDERS);
}

bool batch_take(carpool_request *request, batch *taken) {
    const device *card = next_card(request);
    copy_order *orders = card ? malloc(BATCH_ORDERS * sizeof *orders) : NULL;
    if (!orders)
        return false;
    *taken = (batch){.layers = &request->layers[request->next.layer], .orders = orders};
    chunk chunk;
    for (uint64_t size = 0;
         size < BATCH_BYTES && taken->layer_count < BATCH_LAYERS &&
         taken->order_count + CHUNK_PIECES <= BATCH_ORDERS && next_card(request) == card;
         size += chunk.size) {
        request_take_chunk(request, BATCH_BYTES - size, &chunk);
        chunk_list_orders(&chunk, orders + taken->order_count);
        taken->order_count += chunk.count;
        taken->layer_count = (size_t)(chunk.layer - taken->layers) + 1;
    }
    return true;
}

int batch_move(const batch *batch) {
    return reach_scatter(batch->layers->local->card, batch->orders, batch->order_count, false);
}

void batch_clear(batch *batch) {
    free(batch->orders);
}
