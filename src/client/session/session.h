/* The process's one connection to the daemon. It is made on first use, and again whenever the
 * daemon has gone; a new connection declares every hold before anything else. */
#pragma once

#include "base/socket.h"
#include "client/session/hold.h"

#include <limits.h>

typedef struct call {
    daemon_request request;
    fd_list request_fds;  /* stay the caller's */
    hold *hold;           /* if any: named in the request, and updated from the reply */
    carpool_group *group; /* if any, and there is no hold */
    bool anonymous;       /* the turns of the calling thread do not enclose it */
    bool passive;         /* it is not worth a new connection */
    bool starts_none;     /* nor a new daemon */
    bool returns;         /* only to the socket of the last connection */
    /* If not NULL, these run around each attempt, with no other call in between. */
    void (*before)(struct call *), (*after)(struct call *, int status);
    bool sent, queued;
    instant waiting_since; /* 0 unless it has been awaited */
    daemon_reply reply;
    fd_list reply_fds; /* the caller's after a success */
} call;

/* Names the device, and this process as an importer on it. */
int call_set_device(call *call, const device *device);

/* The extent handle that came with the reply. */
extent_handle call_take_extent(call *call);

/* Gives the daemon's verdict, waiting in its queue if need be. `timeout` is the user's, and 0
 * stands for 10 s. */
int session_call(call *call, double timeout);
instant deadline_for_daemon(double timeout);

/* The same in steps. An attempt gives the daemon at least 1 s to answer. After -EINPROGRESS, await
 * the time for the next. At the end, withdraw. */
int session_attempt(call *call, instant deadline);
int session_await(call *call, instant deadline);
void session_withdraw(const call *queued);

/* Tells the daemon that a hold has ended, and frees it; if the daemon is slow, a later call or the
 * agent does. It keeps the thread's error message, and does nothing to NULL. */
void session_release(hold *hold);

/* For the agent. Gives whether any releases are still to be sent. */
bool session_retry_releases(void);

/* In a forked child: the hold stays with the parent. */
void session_disown(hold *hold);

/* If the connection has gone, makes another. False if that must be repeated. */
bool session_return(void);

/* False if the daemon is known to have gone. It sends nothing. */
bool session_is_alive(void);

/* Has every connection ask for orders, with these fds. Call under tables_lock(). */
void session_listen(fd_list fds);

/* Connects to the daemon's socket, starting a daemon if the settings allow. Gives an fd, and
 * with it the path. */
int daemon_dial(bool may_start, char reached[PATH_MAX], instant deadline);
