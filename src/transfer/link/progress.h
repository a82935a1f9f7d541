/* Serving an engine's sockets and timers: on its own thread, so that the program need make no call,
 * and on any thread that waits. */
#pragma once

#include "transfer/link/link.h"

/* The thread ends once the engine is closed and has no links. */
int progress_start(carpool_engine *engine);
void progress_stop_listening(carpool_engine *engine);

/* Serves the links that are ready now, and gives whether there were any. */
bool progress_run(carpool_engine *engine);

/* For a small access that the peer waits for. One is often followed by another, and waking for that
 * would double its latency. So unless a waiter is driving, the progress thread polls this link. */
void progress_expect_more(carpool_peer *peer);

/* Reads a link until `is_done`, the deadline, or some milliseconds: by polling for POLL_TIME, and
 * then in short sleeps. It releases the lock in between. `peer` must be valid until `is_done`. */
void progress_await(carpool_engine *engine, carpool_peer *peer, bool (*is_done)(void *context),
                    void *context, instant deadline);
