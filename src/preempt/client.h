/* The scheduler's client in an intercepted process, one for each device: it says when it has work,
 * and learns when it may submit. A client and its thread last as long as the process. Without a
 * daemon, it is open.
 *
 * Any thread may call these, from a driver's callback too: the client's lock is the innermost. */
#pragma once

#include "base/error.h"
#include "protocol/job_settings.h"

typedef struct scheduler_client scheduler_client;

/* Runs on the client's thread whenever that wakes, and gives when it next needs to. */
typedef instant client_tender(void *context);

/* What 'carpool run' was given. */
const job_settings *run_settings(void);

/* True in the child of a process that had a client. No driver works there, and the locks may be
 * taken, so every call is passed on untouched. */
bool clients_are_inherited(void);

/* For good, since the driver is shutting down. It waits briefly for a tender that is running. */
void clients_stop_tending(void);

/* Waits for the daemon for about a second. NULL if memory or threads have run out. */
scheduler_client *client_create(const char *uuid, uint64_t device_size, preempt_level level,
                                client_tender *tend, void *context);

/* Its address never changes, and it begins a page. */
seat *client_seat(const scheduler_client *client);
/* A page of zeros for a seat, or NULL. Where it can, it takes the same address in every run: a
 * guarded kernel has that in its source, so the driver's cache of builds then serves it. */
seat *seat_map_private(void);
seat_mode client_mode(const scheduler_client *client);
/* It cannot be held, and nobody waits for it at the moment, so its reports may be rough. */
bool client_is_unopposed(const scheduler_client *client);
bool client_is_open(scheduler_client *client);

/* Returns when the client opens or closes, at the deadline, or early. */
void client_await_change(scheduler_client *client, bool was_open, instant deadline);

/* These bracket a call that may submit work. Report that work before the call ends. */
void client_begin_call(scheduler_client *client);
void client_end_call(scheduler_client *client);

/* These bracket a call that waits for work to end; see linger.h. */
void client_begin_wait(scheduler_client *client);
void client_end_wait(scheduler_client *client);

/* Whether work is on the device, and whether some is waiting for the client to open. */
void client_report(scheduler_client *client, bool running, bool held);

/* Counts the start of a kernel that may wait for those of the job's other processes. While it runs,
 * the clients of those that have started fewer are open, or it would keep the device for nothing.
 */
void client_count_joint(scheduler_client *client);

/* Has the tender run by then. */
void client_remind(scheduler_client *client, instant at);

/* Records a lasting cause for which kernels can only be given this level. The coarsest is kept.
 * LEVEL_NONE says that some commands are not even gated: it shows as gate, with its reason. */
void client_fall_back(scheduler_client *client, preempt_level level, const char *format, ...)
    PRINTF_LIKE(3);

/* What became of one launch. */
typedef struct launch_outcome {
    const char *kernel;
    preempt_level level; /* that it got; LEVEL_NONE if no rival could have held it */
    const char *reason;  /* NULL, or why it got no more. It completes "the kernel NAME ...". */
    instant time;        /* on the device, less the time that it was held */
    instant longest;     /* of that, the longest stretch in which it could not be stopped */
} launch_outcome;

/* For 'carpool ps'. It copies the texts. */
void client_record_launch(scheduler_client *client, const launch_outcome *outcome);

/* The same for any number of launches at LEVEL_NONE, which together took `time`. */
void client_record_unrivalled(scheduler_client *client, const char *kernel, uint64_t launches,
                              instant time);

/* Memory from the vendor's allocator. Charging is false, and undone, if a quota refuses. The first
 * and the last may wait for the daemon, so they are not for callbacks. */
bool client_charge(scheduler_client *client, uint64_t bytes);
void client_refund(scheduler_client *client, uint64_t bytes);
allowance client_allowance(scheduler_client *client, bool even_without_quota);

/* For a program that only asks how large a device is, and so must not become anyone's rival. */
allowance allowance_without_client(const char *uuid, uint64_t device_size);
