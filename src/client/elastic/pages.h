/* Giving an elastic buffer's pages their memory, and saving them. These are under the group's lock.
 */
#pragma once

#include "client/memory/reservation.h"

/* Gives zeroed memory to all of the runs, which are charged for, or to none. It marks nothing. */
int pages_add(reservation *memory, const page_runs *runs);

/* Lists the committed pages as the saved ones. The caller then saves them, side by side. */
int pages_list_for_saving(reservation *memory);

/* Gives each committed page its memory again, with its saved contents or else zeros. The copies may
 * be left in the queue. A failure leaves it asleep. */
int pages_restore(reservation *memory, copy_queue *queue);
