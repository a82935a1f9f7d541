/* The daemon's subsystems together. Only the server, the requests and the reports see them all. */
#pragma once

#include "daemon/admission/admission.h"
#include "daemon/scheduler/scheduler.h"

typedef enum ending {
    END_NOT_YET,
    END_STOP,
    END_HAND_OVER, /* leave everything to the daemon that the keeper starts */
} ending;

typedef struct state {
    accounts accounts;
    admission admission;
    scheduler scheduler;

    uint64_t incarnation;
    bool fell_back; /* the installed daemon would not start */
    struct restart {
        int pipe[2]; /* open while one is wanted; it hangs up when that has ended, either way */
        bool forced;
        int successor; /* the socket to it, or -1 */
    } restart;
    ending ending;
    int exit_pipe[2]; /* hangs up when the daemon has gone */
} state;

/* After any event, and before a reply: tells the keeper, the waiting requests, and the groups whose
 * turns or elastic memory are wanted. */
void state_settle(state *state);

/* The only way out for a tenant. */
void state_remove_tenant(state *state, tenant *tenant);
