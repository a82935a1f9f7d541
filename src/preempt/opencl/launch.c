#include "preempt/opencl/launch.h"

#include "device/host.h"

#include <stdlib.h>
#include <string.h>

#define GROWTH 4                  /* of one piece over the last */
#define LARGEST_GUARDED (1 << 16) /* groups of a piece */

struct launch {
    plan plan;
    queue *queue;
    cl_kernel kernel; /* ours, with the arguments as they were */
    cl_event done;    /* the user event that the marker waits for */
    cl_event marker;
    cl_int status;

    uint64_t finished, wanted; /* groups */
    range piece;
    instant time, piece_took;

    /* A guard's arguments. They are on a processor, which works on this memory in place. */
    cl_mem open, begun;
    unsigned char *begun_bytes;

    cl_uint kept_count;
    kept_object kept[];
};

static void CL_CALLBACK free_bytes(cl_mem object, void *bytes) {
    (void)object;
    free(bytes);
}

static bool add_guard(launch *launch, cl_uint index) {
    const queue *queue = launch->queue;
    uint64_t groups = range_groups(&launch->plan.range), page = host_page_size();
    uint64_t size = round_up(launch->plan.sliced ? MIN(groups, LARGEST_GUARDED) : groups, page);
    if (PROPERTY(clGetKernelInfo, launch->kernel, CL_KERNEL_NUM_ARGS, cl_uint) != index + 2 ||
        !(launch->begun_bytes = aligned_alloc(page, size)))
        return false;
    memset(launch->begun_bytes, 0, size);
    launch->begun =
        next.clCreateBuffer(queue->context, CL_MEM_USE_HOST_PTR, size, launch->begun_bytes, NULL);
    if (!launch->begun) {
        free(launch->begun_bytes);
        return false;
    }
    next.clSetMemObjectDestructorCallback(launch->begun, free_bytes, launch->begun_bytes);
    launch->open = next.clCreateBuffer(queue->context, CL_MEM_USE_HOST_PTR | CL_MEM_READ_ONLY, page,
                                       lane_seat(queue->station->lane), NULL);
    cl_ulong local = 0;
    next.clGetKernelWorkGroupInfo(launch->kernel, queue->device, CL_KERNEL_LOCAL_MEM_SIZE,
                                  sizeof local, &local, NULL);
    return launch->open &&
           local <= PROPERTY(clGetDeviceInfo, queue->device, CL_DEVICE_LOCAL_MEM_SIZE, cl_ulong) &&
           next.clSetKernelArg(launch->kernel, index, sizeof(cl_mem), &launch->open) ==
               CL_SUCCESS &&
           next.clSetKernelArg(launch->kernel, index + 1, sizeof(cl_mem), &launch->begun) ==
               CL_SUCCESS;
}

static void choose_piece(launch *launch) {
    const plan *plan = &launch->plan;
    uint64_t left = range_groups(&plan->range) - launch->finished;
    uint64_t wanted = MAX(launch->wanted / plan->least_groups, 1) * plan->least_groups;
    if (!plan->sliced || left < wanted + plan->least_groups)
        wanted = left;
    if (plan->sliced && plan->guarded)
        wanted = MIN(wanted, LARGEST_GUARDED);
    launch->piece = range_piece(&plan->range, launch->finished, wanted);
}

launch *launch_create(const plan *plan, const kernel *kernel, queue *queue) {
    launch *fresh = calloc(1, sizeof *fresh + kernel->count * sizeof(kept_object));
    if (!fresh)
        return NULL;
    fresh->plan = *plan;
    fresh->queue = queue;
    fresh->wanted = plan->first_groups;
    fresh->kept_count = kernel->count;
    choose_piece(fresh);
    if ((fresh->kernel = next.clCreateKernel(plan->program, kernel->routine->name, NULL)) &&
        kernel_copy_arguments(kernel, fresh->kernel, fresh->kept) == CL_SUCCESS &&
        (!plan->guarded || add_guard(fresh, kernel->count)) &&
        (fresh->done = next.clCreateUserEvent(queue->context, NULL)))
        return fresh;
    launch_end(fresh);
    return NULL;
}

static cl_int enqueue_piece(const launch *launch, cl_command_queue queue, cl_uint count,
                            const cl_event *waits, cl_event *event) {
    const range *piece = &launch->piece;
    return next.clEnqueueNDRangeKernel(queue, launch->kernel, launch->plan.dimensions,
                                       piece->offset, piece->size, piece->local, count, waits,
                                       event);
}

/* In an out-of-order queue, PoCL's marker waits for all earlier commands, whatever its list. */
static cl_int enqueue_marker(launch *launch, cl_event first_piece) {
    const queue *queue = launch->queue;
    const cl_event waits[] = {first_piece, launch->done};
    if (queue->in_order)
        return next.clEnqueueMarkerWithWaitList(queue->handle, 2, waits, &launch->marker);
    cl_int result = CL_SUCCESS;
    cl_mem byte = next.clCreateBuffer(queue->context, 0, 1, NULL, &result);
    if (!byte)
        return result;
    result = next.clEnqueueFillBuffer(queue->handle, byte, "", 1, 0, 1, 2, waits, &launch->marker);
    next.clReleaseMemObject(byte);
    return result;
}

/* A call that is being passed on could come between the first piece and the marker. */
cl_int launch_begin(launch *launch, submission *job) {
    queue *queue = launch->queue;
    if (!queue->spare)
        queue->spare = next.clCreateCommandQueue(queue->context, queue->device, 0, NULL);
    if (!queue->spare || queue->passing)
        return CL_OUT_OF_RESOURCES;
    cl_int result = enqueue_piece(launch, queue->handle, job->count, job->waits, job->event);
    if (result != CL_SUCCESS)
        return result;
    job->command->launch = launch;
    launch->status = enqueue_marker(launch, *job->event);
    if (launch->status != CL_SUCCESS) { /* the program must not take a part for the whole */
        job->failure = launch->status;
    } else if (job->their_event) {
        next.clRetainEvent(*job->their_event = launch->marker);
        event_stand_in(launch->marker, *job->event);
    }
    job->their_event = NULL;
    return CL_SUCCESS;
}

bool launch_goes_on(launch *launch, cl_int status, instant took) {
    launch->status = launch->status ? launch->status : status;
    launch->time += took;
    launch->piece_took += took;
    uint64_t groups = range_groups(&launch->piece);
    if (launch->status != CL_SUCCESS)
        return false;
    if (launch->plan.guarded && memchr(launch->begun_bytes, 0, groups))
        return true;
    if (launch->plan.guarded)
        memset(launch->begun_bytes, 0, groups);
    double fit = (double)groups * (double)piece_time(launch->plan.guarded) /
                 (double)MAX(launch->piece_took, 1);
    launch->wanted =
        (uint64_t)MIN(fit, (double)MAX(launch->wanted, launch->plan.least_groups) * GROWTH);
    launch->piece_took = 0;
    launch->finished += groups;
    if (launch->finished == range_groups(&launch->plan.range))
        return false;
    choose_piece(launch);
    return true;
}

cl_event launch_issue(launch *launch) {
    cl_event event = NULL;
    launch->status = enqueue_piece(launch, launch->queue->spare, 0, NULL, &event);
    next.clFlush(launch->queue->spare);
    return launch->status == CL_SUCCESS ? event : NULL;
}

instant launch_time(const launch *launch) {
    return launch->time;
}

/* The objects go first, so that their memory is free when the program sees the end. */
void launch_end(launch *launch) {
    for (const kept_object *each = launch->kept; each < launch->kept + launch->kept_count; each++) {
        if (each->memory)
            next.clReleaseMemObject(each->memory);
        if (each->sampler)
            next.clReleaseSampler(each->sampler);
    }
    if (launch->kernel)
        next.clReleaseKernel(launch->kernel);
    if (launch->open)
        next.clReleaseMemObject(launch->open);
    if (launch->begun)
        next.clReleaseMemObject(launch->begun);
    if (launch->done) {
        next.clSetUserEventStatus(launch->done, launch->status);
        next.clReleaseEvent(launch->done);
    }
    if (launch->marker)
        next.clReleaseEvent(launch->marker);
    free(launch);
}
