/* The only code that links to PMIx. PMIx stays initialized until the process exits, since MPI may
 * be using it too and a launcher does not let a process come back. */
#include "shmem/job/pmix_plugin.h"
#include "shmem/pmix/absence.h"

#include <errno.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define LONGEST_PAUSE 8 /* seconds between looks for an absent rank */

static pmix_proc_t self;
static pid_t owner;
static bool has_given_up;

static void finish(void) {
    if (getpid() == owner)
        PMIx_Finalize(NULL, 0);
    owner = -1;
}

static void give_up(void) {
    has_given_up = true;
}

/* srun lets the other ranks wait for one that fails, unless it is told. */
static void at_exit(int status, void *unused) {
    (void)unused;
    if (getpid() == owner && has_given_up && status)
        PMIx_Abort(status, "OpenSHMEM could not be initialized", NULL, 0);
    finish();
}

static pmix_status_t get(pmix_rank_t rank, const char *key, pmix_value_t **value) {
    pmix_proc_t whose = self;
    whose.rank = rank;
    return PMIx_Get(&whose, key, NULL, 0, value);
}

static uint32_t count_of(const char *key) {
    pmix_value_t *value = NULL;
    if (get(PMIX_RANK_WILDCARD, key, &value) != PMIX_SUCCESS)
        return 0;
    uint32_t count = value->data.uint32;
    PMIX_VALUE_RELEASE(value);
    return count;
}

static const char *start(int *rank, int *size, bool *one_machine) {
    if (!owner) {
        pmix_status_t status = PMIx_Init(&self, NULL, 0);
        if (status != PMIX_SUCCESS)
            return PMIx_Error_string(status);
        owner = getpid();
        on_exit(at_exit, NULL);
    }
    *rank = (int)self.rank;
    *size = (int)count_of(PMIX_JOB_SIZE);
    *one_machine = (int)count_of(PMIX_LOCAL_SIZE) == *size;
    return *size ? NULL : "the launcher does not give the job's size";
}

static sem_t fence_ended;
static pmix_status_t fence_status; /* published by that */

static void end_fence(pmix_status_t status, void *unused) {
    (void)unused;
    fence_status = status;
    sem_post(&fence_ended);
}

/* The ranks of a machine look at different times, since the first to find anything ends the job. */
static const char *fence(void) {
    static pmix_info_t collect = {.key = PMIX_COLLECT_DATA,
                                  .value = {PMIX_BOOL, .data.flag = true}};
    sem_init(&fence_ended, false, 0);
    pmix_status_t status = PMIx_Fence_nb(NULL, 0, &collect, 1, end_fence, NULL);
    if (status != PMIX_SUCCESS)
        return status == PMIX_OPERATION_SUCCEEDED ? NULL : PMIx_Error_string(status);
    for (time_t pause = 1;; pause = pause < LONGEST_PAUSE ? 2 * pause : pause) {
        struct timespec until;
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_sec += pause + (time_t)(self.rank % 64 / 4);
        if (sem_timedwait(&fence_ended, &until) == 0)
            return fence_status == PMIX_SUCCESS ? NULL : PMIx_Error_string(fence_status);
        const char *absence = errno == ETIMEDOUT ? find_absence(&self) : NULL;
        if (absence)
            return absence;
    }
}

static const char *broadcast(void *bytes, size_t size) {
    static unsigned calls;
    char key[32];
    snprintf(key, sizeof key, "carpool.id.%u", calls++);
    pmix_value_t given = {.type = PMIX_BYTE_OBJECT, .data.bo = {bytes, size}}, *taken = NULL;
    pmix_status_t status = self.rank ? PMIX_SUCCESS : PMIx_Put(PMIX_GLOBAL, key, &given);
    if (status == PMIX_SUCCESS)
        status = PMIx_Commit();
    const char *problem = status == PMIX_SUCCESS ? fence() : NULL;
    if (problem)
        return problem;
    if (status == PMIX_SUCCESS && self.rank)
        status = get(0, key, &taken);
    if (status != PMIX_SUCCESS)
        return PMIx_Error_string(status);
    if (taken && taken->type == PMIX_BYTE_OBJECT && taken->data.bo.size == size)
        memcpy(bytes, taken->data.bo.bytes, size);
    if (taken)
        PMIX_VALUE_RELEASE(taken);
    return NULL;
}

__attribute__((visibility("default")))
const pmix_plugin carpool_pmix_plugin = {start, broadcast, finish, give_up};
