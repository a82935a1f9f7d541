/* Closing memory waits for the device, which would break a graph's capture. A garbage collector may
 * close at any moment, so such a closing is kept until the capture has ended. */
#pragma once

#include "client/memory/reservation.h"

/* Gives whether it has kept the work, which must call this again when it runs. */
bool postpone_if_captured(const reservation *memory, deferred *work);

/* Runs what has been kept. Call it without a group's lock. */
void postponed_review(void);
