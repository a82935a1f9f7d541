/* What is known of each program's source, and building variants of it. */
#include "preempt/opencl/program.h"
#include "preempt/rewrite/includes.h"

#include <stdlib.h>
#include <string.h>

typedef void CL_CALLBACK build_callback(cl_program, void *);

/* Only a program that was made from source has one. */
typedef struct program {
    registered key;
    build *build; /* NULL before the first; under `swapping` */
} program;

static registry programs = REGISTRY;
static pthread_mutex_t swapping = PTHREAD_MUTEX_INITIALIZER;

static build *build_create(const char *obstacle) {
    build *fresh = malloc(sizeof *fresh);
    if (fresh)
        *fresh = (build){.references = 1, .lock = PTHREAD_MUTEX_INITIALIZER, .obstacle = obstacle};
    return fresh;
}

static void build_drop(build *build) {
    /* Acquire and release, so that the last sees what the others did. */
    if (!build || atomic_fetch_sub_explicit(&build->references, 1, memory_order_acq_rel) != 1)
        return;
    for (routine *each = SLIST_FIRST(&build->routines), *following; each; each = following) {
        following = SLIST_NEXT(each, link);
        for (size_t i = 0; i < each->variant_count; i++)
            if (each->variants[i].program)
                next.clReleaseProgram(each->variants[i].program);
        free(each->name);
        free(each);
    }
    free(build->source);
    free(build->options);
    free(build->others);
    free(build);
}

static build *read_build(cl_program handle, const char *options) {
    build *fresh = build_create(NULL);
    size_t size = 0;
    if (!fresh || asked_level == LEVEL_GATE)
        return fresh;
    next.clGetProgramInfo(handle, CL_PROGRAM_SOURCE, 0, NULL, &size);
    fresh->source = calloc(1, size + 1);
    fresh->options = strdup(options ? options : "");
    if (fresh->source && fresh->options &&
        next.clGetProgramInfo(handle, CL_PROGRAM_SOURCE, size, fresh->source, NULL) == CL_SUCCESS)
        fresh->others = includes_gather(fresh->source, fresh->options);
    if (!fresh->others)
        fresh->obstacle = "includes a file that Carpool cannot find";
    return fresh;
}

static routine *routine_create(build *build, const char *name) {
    routine *fresh = malloc(sizeof *fresh);
    char *copy = strdup(name);
    if (!fresh || !copy) {
        free(fresh);
        free(copy);
        return NULL;
    }
    *fresh = (routine){.build = build,
                       .name = copy,
                       .traits.obstacle = build->obstacle,
                       .lock = PTHREAD_MUTEX_INITIALIZER};
    if (build->others)
        fresh->traits = source_examine(build->source, build->others, name);
    SLIST_INSERT_HEAD(&build->routines, fresh, link);
    return fresh;
}

routine *routine_find(cl_program handle, const char *name) {
    const program *known = registry_find(&programs, handle);
    pthread_mutex_lock(&swapping);
    build *build = known ? known->build : NULL;
    if (build)
        atomic_fetch_add_explicit(&build->references, 1, memory_order_relaxed);
    pthread_mutex_unlock(&swapping);
    if (!build && !(build = build_create("was not built from source in one step")))
        return NULL;
    pthread_mutex_lock(&build->lock);
    routine *found = SLIST_FIRST(&build->routines);
    while (found && strcmp(found->name, name) != 0)
        found = SLIST_NEXT(found, link);
    found = found ? found : routine_create(build, name);
    pthread_mutex_unlock(&build->lock);
    if (!found)
        build_drop(build);
    return found;
}

routine *routine_share(routine *routine) {
    atomic_fetch_add_explicit(&routine->build->references, 1, memory_order_relaxed);
    return routine;
}

void routine_drop(routine *routine) {
    if (routine)
        build_drop(routine->build);
}

void routine_record(routine *routine, uint64_t items, uint64_t scalars, instant took, bool whole) {
    atomic_store_explicit(&routine->item_time, (double)MAX(took, 1) / (double)MAX(items, 1),
                          memory_order_relaxed);
    atomic_store_explicit(&routine->scalars, scalars, memory_order_relaxed);
    atomic_fetch_add_explicit(&routine->timings, 1, memory_order_relaxed);
    if (whole && took > slice_time)
        atomic_fetch_add_explicit(&routine->uncut_time, took, memory_order_relaxed);
}

/* A variant must be made of what the original was. */
static bool includes_are_unchanged(const build *build) {
    char *now = includes_gather(build->source, build->options);
    bool same = now && strcmp(now, build->others) == 0;
    free(now);
    return same;
}

static cl_program build_variant(const routine *routine, cl_context context, cl_device_id device,
                                const variant *wanted) {
    const build *build = routine->build;
    char *text = source_rewrite(build->source, routine->name, &wanted->shape, wanted->guarded);
    cl_program program =
        text ? next.clCreateProgramWithSource(context, 1, (const char **)&text, NULL, NULL) : NULL;
    free(text);
    size_t globals = 0; /* variables of the program, of which a variant would have its own */
    if (program &&
        (next.clBuildProgram(program, 1, &device, build->options, NULL, NULL) ||
         (next.clGetProgramBuildInfo(program, device, CL_PROGRAM_BUILD_GLOBAL_VARIABLE_TOTAL_SIZE,
                                     sizeof globals, &globals, NULL) == CL_SUCCESS &&
          globals) ||
         !includes_are_unchanged(build))) {
        next.clReleaseProgram(program);
        return NULL;
    }
    return program;
}

static bool same_shape(const launch_shape *a, const launch_shape *b) {
    return a->fakes_offset == b->fakes_offset && a->fakes_size == b->fakes_size &&
           memcmp(a->offset, b->offset, sizeof a->offset) == 0 &&
           memcmp(a->size, b->size, sizeof a->size) == 0;
}

cl_program routine_variant(routine *routine, cl_context context, cl_device_id device,
                           const launch_shape *shape, bool guarded, bool may_build,
                           const char **obstacle) {
    pthread_mutex_lock(&routine->lock);
    variant *found = routine->variants, *end = found + routine->variant_count;
    while (found < end && (found->guarded != guarded || !same_shape(&found->shape, shape)))
        found++;
    cl_program program = NULL;
    if (found == routine->variants + MAX_VARIANTS) {
        *obstacle = "reads the size of its launch, and is launched in too many sizes";
    } else if (found < end || may_build) {
        if (found == end) {
            *found = (variant){.shape = *shape, .guarded = guarded};
            if (includes_are_unchanged(routine->build))
                found->program = build_variant(routine, context, device, found);
            WRITE(routine->builds, ++routine->variant_count);
            atomic_store_explicit(&routine->uncut_time, 0, memory_order_relaxed);
        }
        if (!(program = found->program))
            *obstacle = "does not build when rewritten, has global variables, or includes a file "
                        "that has changed";
    }
    pthread_mutex_unlock(&routine->lock);
    return program;
}

static cl_program CL_API_CALL create(cl_context context, cl_uint count, const char **strings,
                                     const size_t *lengths, cl_int *error) {
    cl_program handle = next.clCreateProgramWithSource(context, count, strings, lengths, error);
    program *fresh = handle ? calloc(1, sizeof *fresh) : NULL;
    if (fresh && !registry_add(&programs, &fresh->key, handle))
        free(fresh);
    return handle; // NOLINT(clang-analyzer-unix.Malloc): the registry has it
}

static cl_int CL_API_CALL retain(cl_program handle) {
    registry_retain(&programs, handle);
    return next.clRetainProgram(handle);
}

static cl_int CL_API_CALL release(cl_program handle) {
    program *last = registry_release(&programs, handle);
    if (last)
        build_drop(last->build);
    free(last);
    return next.clReleaseProgram(handle);
}

static build *swap_build(program *program, build *fresh) {
    pthread_mutex_lock(&swapping);
    build *old = program->build;
    program->build = fresh;
    pthread_mutex_unlock(&swapping);
    return old;
}

/* It is recorded first, since the callback may make kernels. A build that is refused may have left
 * the one before in place, so after a failure nothing is known. */
static cl_int CL_API_CALL build_program(cl_program handle, cl_uint count,
                                        const cl_device_id *devices, const char *options,
                                        build_callback *callback, void *context) {
    program *known = registry_retain(&programs, handle);
    if (!known)
        return next.clBuildProgram(handle, count, devices, options, callback, context);
    next.clRetainProgram(handle);
    build_drop(swap_build(known, read_build(handle, options)));
    cl_int result = next.clBuildProgram(handle, count, devices, options, callback, context);
    if (result != CL_SUCCESS)
        build_drop(swap_build(known, NULL));
    release(handle);
    return result;
}

void hook_programs(cl_icd_dispatch *table) {
    table->clCreateProgramWithSource = create;
    table->clBuildProgram = build_program;
    table->clRetainProgram = retain;
    table->clReleaseProgram = release;
}
