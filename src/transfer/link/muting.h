/* When to mute a link. A muted link is out of the epoll set, since each packet would wake the
 * progress thread although another thread polls it. It is back about a millisecond after the last
 * poll, and what the peer asks meanwhile has to wait. */
#pragma once

#include "transfer/link/link.h"

#define MOST_DRIVEN 16 /* links that are muted for waiters who drive the engine */

/* Makes the engine's timer, which the caller closes even after a failure. The second is for when
 * that has run out. */
int muting_start(carpool_engine *engine);
void muting_review(carpool_engine *engine);

/* A thread that polls this one link has found something on it; or wants to sleep on it, for less
 * than half a millisecond, which it may only if the second gives true. */
void muting_note_poll(carpool_peer *peer, instant now);
bool muting_begin_doze(carpool_peer *peer, instant now);

/* A small frame has come; if `is_awaited`, the peer waits for its answer. Gives whether a waiter is
 * driving the engine now. */
bool muting_note_frame(carpool_peer *peer, bool is_awaited);

/* These bracket a waiter's round. The first gives the links that it is to poll. */
size_t muting_begin_round(carpool_engine *engine, carpool_peer *links[MOST_DRIVEN]);
void muting_end_round(carpool_engine *engine, bool heard);
