/* The process's one connection to the daemon. It is made on first use, and again whenever the
 * daemon has gone; a new connection declares every hold before anything else. */
#pragma once

#include "base/socket.h"
#include "client/hold.h"

typedef struct call {
    daemon_request request;
    fd_list request_fds; /* stay the caller's */
    hold *hold;          /* if any: named in the request, and updated from the reply */
    daemon_reply reply;
    fd_list reply_fds; /* the caller's after a success */
} call;

/* Gives the daemon's verdict. `timeout` is the user's; the daemon gets at least 1 s to answer, and
 * 10 s if it is 0. */
int connection_call(call *call, double timeout);

/* The extent handle that came with the reply. */
extent_handle call_take_extent(call *call);

/* Tells the daemon that a hold has ended, and frees it. If the daemon is slow, a later call does.
 */
void connection_release(hold *hold);

/* Read under fork_lock(). */
extern LIST_HEAD(hold_list, hold) connection_holds;

/* Connects to the daemon's socket, starting a daemon if the settings allow. Gives an fd. */
int daemon_dial(bool may_start, instant deadline);
