/* A launch that is cut into pieces. The first is in the program's queue, in the launch's place, and
 * is followed there by a marker that waits for the last. The others go to a queue of ours, one at a
 * time, each sized by how long the one before took. A guarded piece is repeated until all of its
 * work-groups have begun. */
#pragma once

#include "preempt/opencl/program.h"
#include "preempt/opencl/queue.h"
#include "preempt/rewrite/range.h"

typedef struct launch launch;

/* How a launch is to be cut. */
typedef struct plan {
    cl_uint dimensions;
    range range;
    cl_program program;
    bool guarded;
    bool sliced;           /* if not, it is guarded as a whole */
    uint64_t least_groups; /* that fill the device */
    uint64_t first_groups;
} plan;

/* How long a piece should take. A guard stops by itself, but the groups that leave take time too.
 */
static inline instant piece_time(bool guarded) {
    return guarded ? 16 * slice_time : slice_time;
}

/* The first gives NULL if it cannot be done. If the second fails, nothing was enqueued; otherwise
 * the submission's command has the launch. */
launch *launch_create(const plan *plan, const kernel *kernel, queue *queue);
cl_int launch_begin(launch *launch, submission *job);

/* The pump's. After a piece has ended, the first says whether there is another. */
bool launch_goes_on(launch *launch, cl_int status, instant took);
cl_event launch_issue(launch *launch);
instant launch_time(const launch *launch);

/* Completes the program's event, and frees it. */
void launch_end(launch *launch);
