/* The launch of a kernel: whether it is passed on, gated, sliced or guarded. */
#include "preempt/opencl/launch.h"

/* Without a rival, a kernel that takes this long is still gated, which costs it under 1%; and so
 * are its first launches, until one has been timed. */
#define WORTH_A_GATE (5 * MILLISECOND)
#define UNMEASURED_GATES 16

/* The time that a kernel must cost the others before a further variant of it is built. */
#define WORTH_A_BUILD (100 * MILLISECOND)

#define ITEMS_OF_A_UNIT 2048 /* that a GPU keeps resident on each */
#define LARGEST_WHOLE_GUARD (1 << 24)

typedef struct request {
    queue *queue;
    cl_kernel handle;
    kernel *kernel;
    plan plan;
    bool has_local;
    uint64_t scalars;
    instant expected; /* NEVER before it has been timed */
    bool sure;        /* it was timed with these arguments */
} request;

static void fall_back(const request *request, preempt_level level, const char *obstacle) {
    lane_fall_back(request->queue->station->lane, level, "the kernel %.100s %s",
                   request->kernel->routine->name, obstacle);
}

/* What can be said without asking the driver. */
static preempt_level level_for(const request *request) {
    const kernel_traits *traits = &request->kernel->routine->traits;
    const char *obstacle = kernel_obstacle(request->kernel);
    if (!obstacle && request->queue->shares_context)
        obstacle = "is in a context of several devices";
    if (!obstacle && !request->has_local && traits->sees_groups)
        obstacle = "depends on a local size that it leaves to the driver";
    if (!obstacle && !range_is_regular(&request->plan.range))
        obstacle = "has work-groups of different sizes, or ids of more than 31 bits";
    if (obstacle || asked_level == LEVEL_GATE) {
        if (asked_level != LEVEL_GATE)
            fall_back(request, LEVEL_GATE, obstacle);
        return LEVEL_GATE;
    }
    if (asked_level == LEVEL_GUARD && traits->guard_obstacle)
        fall_back(request, LEVEL_SLICE, traits->guard_obstacle);
    return traits->guard_obstacle || !request->queue->station->is_processor ? LEVEL_SLICE
                                                                            : asked_level;
}

static void measure_device(request *request) {
    cl_device_id device = request->queue->device;
    range *range = &request->plan.range;
    if (!request->has_local) {
        size_t group = 1, largest[8] = {1, 1, 1};
        next.clGetKernelWorkGroupInfo(request->handle, device, CL_KERNEL_WORK_GROUP_SIZE,
                                      sizeof group, &group, NULL);
        next.clGetDeviceInfo(device, CL_DEVICE_MAX_WORK_ITEM_SIZES, sizeof largest, largest, NULL);
        range_choose_local(range, group, largest);
    }
    uint64_t units = PROPERTY(clGetDeviceInfo, device, CL_DEVICE_MAX_COMPUTE_UNITS, cl_uint);
    uint64_t each = request->queue->station->is_processor
                        ? 1
                        : ITEMS_OF_A_UNIT / (range_items(range) / range_groups(range));
    request->plan.least_groups = MAX(units, 1) * MIN(MAX(each, 1), 32);
}

/* A kernel that has not been timed gets one variant on trust, if it is large. */
static bool may_build(const request *request) {
    routine *routine = request->kernel->routine;
    if (request->expected != NEVER)
        return request->expected > slice_time && request->expected + READ(routine->uncut_time) >=
                                                     WORTH_A_BUILD * (READ(routine->builds) != 0);
    return READ(routine->builds) < 2 &&
           range_groups(&request->plan.range) >= 8 * request->plan.least_groups;
}

static launch *try_plan(request *request, bool guarded, bool sliced, const char **obstacle) {
    routine *routine = request->kernel->routine;
    plan *plan = &request->plan;
    launch_shape shape = {.fakes_offset = sliced && routine->traits.sees_offset,
                          .fakes_size = sliced && routine->traits.sees_size};
    for (int i = 0; i < 3; i++) {
        shape.offset[i] = shape.fakes_offset ? plan->range.offset[i] : 0;
        shape.size[i] = shape.fakes_size ? plan->range.size[i] : 0;
    }
    plan->program = guarded || shape.fakes_offset || shape.fakes_size
                        ? routine_variant(routine, request->queue->context, request->queue->device,
                                          &shape, guarded, may_build(request), obstacle)
                        : PROPERTY(clGetKernelInfo, request->handle, CL_KERNEL_PROGRAM, cl_program);
    plan->guarded = guarded;
    plan->sliced = sliced;
    /* With other arguments it may take any time, so it begins with a small part. */
    double groups = (double)range_groups(&plan->range);
    double fit = groups * (double)piece_time(guarded) / (double)MAX(request->expected, 1);
    plan->first_groups = (uint64_t)MIN(fit, request->sure ? groups : groups / 64);
    launch *fresh = plan->program ? launch_create(plan, request->kernel, request->queue) : NULL;
    if (plan->program && !fresh)
        *obstacle = "cannot be launched when rewritten";
    return fresh;
}

/* NULL if it is to run whole. A guard over the whole range needs no variant for each shape, but
 * takes longer to leave the device. */
static launch *cut(request *request, preempt_level level) {
    measure_device(request);
    uint64_t groups = range_groups(&request->plan.range);
    bool is_long = request->expected != NEVER && request->expected > WORTH_A_GATE;
    if (groups <= request->plan.least_groups) {
        if (is_long && request->sure && READ(request->kernel->routine->timings) > 1)
            fall_back(request, LEVEL_GATE, "has too few work-groups to cut");
        return NULL;
    }
    const char *obstacle = NULL;
    launch *fresh = NULL;
    if (level == LEVEL_GUARD) {
        const kernel_traits *traits = &request->kernel->routine->traits;
        bool whole = traits->sees_size && groups <= LARGEST_WHOLE_GUARD;
        fresh = try_plan(request, true, !whole, &obstacle);
        if (obstacle)
            fall_back(request, LEVEL_SLICE, obstacle);
        obstacle = NULL;
    }
    fresh = fresh ? fresh : try_plan(request, false, true, &obstacle);
    if (obstacle)
        fall_back(request, LEVEL_GATE, obstacle);
    return fresh;
}

static bool read_request(request *request, const size_t *offset, const size_t *size,
                         const size_t *local) {
    cl_uint dimensions = request->plan.dimensions;
    if (!request->queue || !request->kernel || !size || dimensions < 1 || dimensions > 3)
        return false;
    range *range = &request->plan.range;
    for (cl_uint i = 0; i < 3; i++) {
        range->offset[i] = offset && i < dimensions ? offset[i] : 0;
        range->size[i] = i < dimensions ? size[i] : 1;
        range->local[i] = local && i < dimensions ? local[i] : 1;
    }
    const routine *routine = request->kernel->routine;
    double time = READ(routine->item_time) * (double)range_items(range);
    request->has_local = local;
    request->scalars = kernel_scalars(request->kernel);
    request->expected = READ(routine->timings) ? (instant)MIN(time, 1e15) : NEVER;
    request->sure = request->expected != NEVER && request->scalars == READ(routine->scalars);
    return range_items(range);
}

static attention attention_for(const request *request) {
    routine *routine = request->kernel->routine;
    if (lane_mode(request->queue->station->lane) != SEAT_ALONE)
        return ATTEND_IF_RIVALS;
    bool gated = request->expected == NEVER
                     ? atomic_fetch_add_explicit(&routine->untimed_launches, 1,
                                                 memory_order_relaxed) < UNMEASURED_GATES
                     : request->expected >= WORTH_A_GATE;
    return gated ? ATTEND_GATED : ATTEND_IF_RIVALS;
}

static cl_int CL_API_CALL enqueue_kernel(cl_command_queue queue, cl_kernel handle,
                                         cl_uint dimensions, const size_t *offset,
                                         const size_t *size, const size_t *local, cl_uint count,
                                         const cl_event *waits, cl_event *event) {
    request request = {.queue = queue_of(queue),
                       .handle = handle,
                       .kernel = kernel_of(handle),
                       .plan.dimensions = dimensions};
    bool known = read_request(&request, offset, size, local);
    preempt_level level = known ? level_for(&request) : LEVEL_GATE;
    bool is_short = request.sure && request.expected <= slice_time + slice_time / 2;
    launch *launch =
        level > LEVEL_GATE && !is_short && lane_mode(request.queue->station->lane) == SEAT_GATED
            ? cut(&request, level)
            : NULL;

    submission job = {.count = count, .waits = waits, .event = event};
    submission_begin(&job, request.queue, COMMAND_WORK,
                     launch  ? ATTEND_CUT
                     : known ? attention_for(&request)
                             : ATTEND_IF_RIVALS);
    bool is_joint = known && request.kernel->routine->traits.waits_for_peers;
    if (is_joint && job.command && job.command->gate)
        job.command->is_joint = true;
    else if (is_joint)
        lane_count_joint(request.queue->station->lane);
    if (job.command && known) {
        job.command->routine = routine_share(request.kernel->routine);
        job.command->items = range_items(&request.plan.range);
        job.command->scalars = request.scalars;
        job.command->expected = request.sure ? request.expected : NEVER;
    }
    if (launch && job.command && launch_begin(launch, &job) == CL_SUCCESS)
        return submission_end(&job, CL_SUCCESS);
    if (launch) /* if the call is at fault, the driver says so next */
        launch_end(launch);
    return submission_end(&job,
                          next.clEnqueueNDRangeKernel(queue, handle, dimensions, offset, size,
                                                      local, job.count, job.waits, job.event));
}

void hook_launches(cl_icd_dispatch *table) {
    table->clEnqueueNDRangeKernel = enqueue_kernel;
}
