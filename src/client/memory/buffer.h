/* Buffers, and the slabs that small ones share. */
#pragma once

#include "client/memory/reservation.h"

struct carpool_buffer {
    reservation *memory;
    uint64_t offset, size;
    LIST_ENTRY(carpool_buffer) link; /* under the group's lock */
    deferred closing;
};

/* How to get an extent. */
typedef struct extent_wish {
    carpool_group *group;
    const device *device;
    uint64_t size;
    uint32_t flags; /* for the request */
    bool zeroed;    /* even if it is a spare */
    double timeout;
} extent_wish;

/* A spare, or a new one from the daemon. It is not yet a member of its group. */
int buffer_obtain_memory(const extent_wish *wish, reservation **obtained);

/* Checks the options, and fills in the wish's group, device and timeout. The tag is never NULL. */
int buffer_read_options(const carpool_buffer_options *given, extent_wish *wish, const char **tag,
                        carpool_on_sleep *on_sleep);

/* Makes a new reservation a member of its group, with one buffer that keeps its size. Under the
 * group's lock. */
void buffer_take_whole(carpool_buffer *buffer, reservation *memory, const char *tag,
                       carpool_on_sleep on_sleep);

/* The rest are under the group's lock. See slab.c. */

/* The size of the slab for a buffer, or 0 if it is too large for one. */
uint64_t slab_size_for(const device *device, uint64_t size);

int slab_begin(reservation *memory);
void slab_end(reservation *memory);

/* Finds a place among the awake slabs that match, and references that reservation. Its bytes are
 * old. */
bool slab_place(carpool_group *group, const device *device, const char *tag,
                carpool_on_sleep on_sleep, carpool_buffer *buffer);
void slab_vacate(const carpool_buffer *buffer);
