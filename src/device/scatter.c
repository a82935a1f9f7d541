/* Many copies on a card at once. A call to the driver takes microseconds, in which a card could
 * move megabytes, so one launch of a kernel does them all. It reads its orders from pinned memory.
 * What the kernel does not take goes to the driver's batched copy, if there is one. */
#include "base/log.h"
#include "device/driver.h"

/* Fewer orders than this are quicker as calls. */
#define FEWEST_ORDERS 4
/* From these sizes on, the copy engines keep up with a card or a bus, and need no room among the
 * program's kernels. An order in a batch takes a microsecond or two. */
#define LARGE (16 * MIB)
#define LARGE_FOR_A_BUS (64 * KIB)
/* What one block copies, so that a few long orders still fill the card. */
#define TILE (64 * KIB)
#define MOST_TILES (STAGING_SIZE / sizeof(copy_order))

void reach_prepare_scatter(const device *card) {
    if (card->kind->driver->load_scatter)
        TIDY(card, driver->load_scatter(card));
    if (!atomic_load_explicit(&card->session->copy_kernel, memory_order_relaxed))
        LOG(WARNING, DEVICE, "%s has no copy kernel, so the driver copies each scattered block",
            card->name);
}

static int copy_in_batches(const device *card, const copy_order *orders, size_t count,
                           void *stream) {
    const driver *driver = card->kind->driver;
    void *to[BATCH_LIMIT], *from[BATCH_LIMIT];
    size_t sizes[BATCH_LIMIT];
    int status = 0;
    for (size_t some = 0; count && status == 0; orders += some, count -= some) {
        some = MIN(count, BATCH_LIMIT);
        for (size_t i = 0; i < some; i++) {
            to[i] = orders[i].to;
            from[i] = (void *)orders[i].from;
            sizes[i] = orders[i].size;
        }
        status = some < FEWEST_ORDERS
                     ? 1
                     : driver->copy_batch(card, &(copy_batch){to, from, sizes, some}, stream);
        for (size_t i = 0; status > 0 && i < some; i++)
            status = driver->copy(to[i], from[i], sizes[i], stream) ?: i + 1 < some;
    }
    return status;
}

static int launch_tiles(const device *card, const copy_order *orders, size_t count,
                        copy_order *tiles, void *stream) {
    const driver *driver = card->kind->driver;
    size_t filled = 0;
    int status = 0;
    for (const copy_order *each = orders; each < orders + count && status == 0; each++) {
        if (each->size >= LARGE || filled + LARGE / TILE > MOST_TILES) {
            status = driver->copy(each->to, each->from, each->size, stream);
            continue;
        }
        for (uint64_t at = 0; at < each->size; at += TILE)
            tiles[filled++] = (copy_order){(char *)each->to + at, (const char *)each->from + at,
                                           MIN(TILE, each->size - at)};
    }
    return status == 0 && filled ? driver->scatter(card, tiles, filled, stream) : status;
}

/* Without a piece for the tiles, the driver copies them. */
static int scatter(const device *card, const copy_order *orders, size_t count, char *piece) {
    void *stream = NULL;
    int status = stream_borrow(card, &stream);
    if (status < 0)
        return status;
    return stream_return(card, stream,
                         piece ? launch_tiles(card, orders, count, (copy_order *)piece, stream)
                               : copy_in_batches(card, orders, count, stream));
}

static bool is_for_the_kernel(const device *card, const copy_order *orders, size_t count,
                              bool crosses_bus) {
    uint64_t size = 0;
    for (size_t i = 0; crosses_bus && i < count; i++)
        size += orders[i].size;
    return count >= FEWEST_ORDERS && size < count * LARGE_FOR_A_BUS &&
           atomic_load_explicit(&card->session->copy_kernel, memory_order_acquire) &&
           !atomic_load_explicit(&card->session->has_foreign_memory, memory_order_relaxed);
}

int reach_scatter(const device *card, const copy_order *orders, size_t count, bool crosses_bus) {
    char *piece = NULL;
    int status =
        is_for_the_kernel(card, orders, count, crosses_bus) ? reach_staging_take(card, &piece) : 0;
    if (status == 0)
        VISIT(card, status, scatter(card, orders, count, piece));
    reach_staging_give(card, piece);
    return status;
}
