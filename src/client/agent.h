/* The agent: a thread that takes the daemon's orders, and releases spares that have grown old. It
 * starts with the first buffer or turn, and sleeps unless it has something to do. */
#pragma once

#include "client/group.h"

int agent_start(void);

/* These never block, and need the agent to have started. A chore runs on its thread. */
void agent_nudge(void);
void agent_post(chore *chore);

void agent_reset_in_child(void);
