/* What an elastic buffer is charged: the pages that it uses or else its minimum, and a few more as
 * slack, within which it moves without a message. The slack counts as spare, and the agent gives it
 * back when the daemon asks. But for that, one thread changes a charge at a time. */
#pragma once

#include "client/session/session.h"

typedef struct charge charge;

/* A request for a larger charge. It may be queued, as any call may. */
typedef struct resizing {
    call call;
    charge *charge;
    uint64_t more;    /* bytes to take into use */
    uint64_t minimum; /* if it `sets_minimum` */
    bool sets_minimum, wants_slack;
} resizing;

/* It has no minimum, and nothing in use. `size` is the buffer's, in whole pages. */
int charge_begin(carpool_group *group, const device *device, uint64_t size, uint64_t page_size,
                 double timeout, charge **begun);
/* The hold stays the charge's, which releases it. */
hold *charge_hold(const charge *charge);
void charge_end(charge *charge);

/* Takes bytes into use if they are already charged. */
bool charge_take(charge *charge, uint64_t bytes);
/* Takes them out of use, and tells the daemon if that matters. Keeps the thread's message. */
void charge_give(charge *charge, uint64_t bytes);
/* Gives back the slack. */
void charge_settle(charge *charge);

/* As session_attempt(). At the end, conclude: with `stands`, a request that is queued stays so for
 * a second, and the charge's next one takes its place. */
int charge_attempt(resizing *job, instant deadline);
void charge_conclude(resizing *job, bool stands);

/* Tells the daemon, without a message, how much of what is in use has been committed. */
void charge_show(charge *charge, uint64_t committed);

/* Any thread may call these. The last two make no system call while some is wanted. */
uint64_t charge_committed(const charge *charge);
uint64_t charge_minimum(const charge *charge);
uint64_t charge_wanted(const charge *charge);
int charge_await_wanted(const charge *charge, instant deadline);

/* For the agent: settles every charge. */
void charges_trim(void);
