/* This process as a member of its job: joining, leaving, and ending it. */
#pragma once

#include "shmem/job/hub.h"

#include <carpool_shmem/kernel/layout.h>

extern struct job {
    job_id id;
    int me, size;             /* 0 outside a job */
    char host[HUB_BODY_SIZE]; /* at which the other machines reach this one */
    bool encrypts;            /* this PE asks for that, or the id says so */

    /* A PE has left, having begun only this many of the world's collectives. The count is
     * UINT64_MAX until then, and releases the PE. */
    _Atomic uint64_t left_after;
    int leaver;
} job;

/* Finds out from the launcher, if there is one, which PE this is. Alone, the id stays zero. */
int launch_find(job_id *id, int *me, int *size);

/* Before an _exit(0), which the launcher would otherwise take for a failure. */
void launch_finish(void);

/* After a failure to start, of which the hub may not have heard. */
void launch_give_up(void);

/* Starts a hub on a thread of this process. */
int job_start_hub(bool for_other_machines, job_id *id);

/* A key for encrypting. A launcher may hand out the id in the clear, so this also takes the user's
 * secret. It loads OpenSSL. */
int job_derive_key(const job_id *id, const char *purpose, uint8_t key[TLS_KEY_SIZE]);

int job_join(const job_id *id, int me, int size);

/* Gives every PE's offer, each of HUB_BODY_SIZE. Only until job_watch(). */
int job_exchange(const void *offer, void *offers);

/* Starts a thread, which must call job_await_news() until the job is over. That ends this process
 * with the job. It takes over the listener, at which neighbours ask for memory. */
int job_watch(int listener, void *(*watch)(void *));

typedef struct job_news {
    bool is_over, must_flush;
    int ready_listener; /* or -1 */
} job_news;

job_news job_await_news(void);

/* Names a word that is set when this process begins to end, so that kernels stop waiting; or NULL.
 */
#define JOB_ALARMS 2
void job_set_alarm(int which, carpool_word *word);

/* Has that thread told soon to flush the outboxes. */
void job_plan_flush(void);

/* Returns once every PE has called it. */
void job_leave(uint64_t collectives);

/* After a failure to start; and in a forked child. */
void job_give_up(void);
void job_forget(void);

/* Tells the other PEs to end. Only one thread returns from this. */
void job_end(int status, end_cause cause);

/* Ends the job and this process, after an error that has been reported. */
_Noreturn void job_abort(void);

/* For a failure to reach a PE, with the thread's message. If that PE has died, the job ends for
 * that reason instead. */
_Noreturn void job_lose(const char *call, int pe);

/* Whether this thread has ended the job, and so is exiting. It must then wait for nobody; the
 * second function exits now in that case. The first never returns if another thread is ending the
 * process.
 */
bool job_is_mine_to_end(void);
void job_exit_if_ending(void);

/* For a thread that cannot run the program's exit handlers. */
_Noreturn void job_exit_now(void);
