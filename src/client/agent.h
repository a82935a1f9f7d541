/* The agent: a thread that takes the daemon's orders, reconnects after a restart, and releases
 * spares that have grown old. It starts with the first hold, and sleeps unless it has something to
 * do. */
#pragma once

#include "client/group.h"

int agent_start(void);

/* These never block. A chore runs on its thread, so it must have started. */
void agent_nudge(void);
void agent_post(chore *chore);

void agent_reset_in_child(void);
