/* Kernels on OpenCL. KERNEL_FOLDER in the environment has kernels.h. */
#include "../cases.h"
#include "driver.h"

#include <dlfcn.h>
#include <shmemx_opencl.h>

static const char language_source[] = "#define KERNEL kernel\n"
                                      "#define GLOBAL global\n"
                                      "#define ALL(routine) routine##_work_group\n"
                                      "#define ITEM ((uint)get_local_id(0))\n"
                                      "#define ITEMS ((uint)get_local_size(0))\n"
                                      "#define MEET() barrier(CLK_GLOBAL_MEM_FENCE)\n"
                                      "#include \"kernels.h\"\n";

static const char small_source[] =
    "kernel void count(shmem_ctx_t ctx, global long *total) {\n"
    "    shmem_ctx_long_atomic_add(ctx, total, 1, 0); // no shmemx_ctx_barrier_all\n"
    "}\n"
    "#define AWAIT(word) shmemx_ctx_long_wait_until(ctx, word, SHMEM_CMP_NE, 0)\n"
    "void await(shmem_ctx_t ctx, global long *word) { AWAIT(word); }\n"
    "kernel __attribute__((vec_type_hint(int))) void waits(shmem_ctx_t ctx, global long *word) {\n"
    "    shmem_ctx_long_p(ctx, word + 1, 1, (shmemx_ctx_my_pe(ctx) + 1) % shmemx_ctx_n_pes(ctx));\n"
    "    await(ctx, word);\n"
    "}\n"
    "kernel void fences(shmem_ctx_t ctx, global long *word) {\n"
    "    shmemx_ctx_long_wait_until(ctx, word, SHMEM_CMP_NE, 0);\n"
    "    volatile global long *late = (global long *)*word;\n"
    "    for (long i = 1; i <= 100; i++) {\n"
    "        shmem_ctx_long_p(ctx, (global long *)late, i, shmemx_ctx_my_pe(ctx));\n"
    "        shmem_ctx_fence(ctx);\n"
    "        word[1] += shmem_ctx_long_g(ctx, word, shmemx_ctx_my_pe(ctx)) && *late != i;\n"
    "    }\n"
    "}\n"
    "kernel void joins(shmem_ctx_t ctx, global long *word) {\n"
    "    volatile global long *begun = word + 1;\n"
    "    long adds = 0;\n"
    "    atom_inc(begun);\n"
    "    for (int left = 100000; left; left -= *begun == 2, adds++)\n"
    "        shmem_ctx_long_atomic_inc(ctx, word, shmemx_ctx_my_pe(ctx));\n"
    "    shmem_ctx_long_atomic_add(ctx, word, -adds, shmemx_ctx_my_pe(ctx));\n"
    "}\n"
    "kernel void errs(shmem_ctx_t ctx, global long *word) {\n"
    "    if (*word == 1) shmem_ctx_long_p(ctx, word, 1, 4 + width);\n"
    "    if (*word == 2) shmem_ctx_long_p(ctx, (global long *)4096, 1, 0);\n"
    "    if (*word == 3) HIDDEN(ctx);\n"
    "    if (*word == 4) shmemx_ctx_global_exit(ctx, 5);\n"
    "    shmem_ctx_long_atomic_inc(ctx, word + 1, 0);\n"
    "}\n";

static cl_device_id device;
static cl_context context;
static cl_command_queue queue;
static cl_program program;
static cl_mem plain;
static long word[2];
static bool hides_atomics;

/* The library finds this before the loader's. */
cl_int clGetDeviceInfo(cl_device_id id, cl_device_info name, size_t room, void *value,
                       size_t *length) {
    __typeof__(clGetDeviceInfo) *real = dlsym(RTLD_NEXT, "clGetDeviceInfo");
    cl_int result = real(id, name, room, value, length);
    if (hides_atomics && name == CL_DEVICE_SVM_CAPABILITIES)
        *(cl_device_svm_capabilities *)value &= ~(cl_bitfield)CL_DEVICE_SVM_ATOMICS;
    return result;
}

static void open_device(const char *source) {
    cl_platform_id platform = NULL;
    char options[4096];
    snprintf(options, sizeof options, "-Werror -D width=3 -DHIDDEN=shmemx_ctx_sync_all -I%s",
             getenv("KERNEL_FOLDER"));
    CHECK(!clGetPlatformIDs(1, &platform, NULL));
    CHECK(!clGetDeviceIDs(platform, CL_DEVICE_TYPE_CPU, 1, &device, NULL));
    context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    queue = clCreateCommandQueueWithProperties(context, device, NULL, NULL);
    CHECK((program = shmemx_cl_build(context, device, source, options, NULL)) != NULL);
}

static cl_kernel kernel_on(const char *name, long *words) {
    cl_kernel kernel = clCreateKernel(program, name, NULL);
    CHECK(!shmemx_cl_set_arg(kernel, 1, words));
    return kernel;
}

static cl_int launch(cl_kernel kernel, size_t groups, size_t items) {
    return shmemx_cl_launch(queue, kernel, 1, &(size_t){groups * items}, &items);
}

static void start(const kernel_run *run) {
    static long zeros[GROUP_WORDS];
    cl_kernel kernel = kernel_on(run->name, run->words);
    plain = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof zeros, zeros, NULL);
    CHECK(!clSetKernelArg(kernel, 2, sizeof(cl_mem), &plain));
    CHECK(!clSetKernelArg(kernel, 3, sizeof run->team, &run->team));
    CHECK(!launch(kernel, 1, GROUP_ITEMS));
    clReleaseKernel(kernel);
}

static long finish(void) {
    long line = -1;
    CHECK(!clEnqueueReadBuffer(queue, plain, CL_TRUE, 0, sizeof line, &line, 0, NULL, NULL));
    clReleaseMemObject(plain);
    return line;
}

CASE(opencl, the_kernels_on_opencl) {
    open_device(language_source);
    run_kernels(&(language){start, finish});
}

CASE(opencl, a_kernel_that_does_not_wait_may_be_of_any_size_and_is_counted) {
    static long total;
    shmemx_stats_t stats;
    open_device(small_source);
    cl_kernel kernel = kernel_on("count", &total);
    CHECK(!launch(kernel, 500, 8) && !clFinish(queue));
    shmemx_stats_read(&stats);
    CHECK(!stats.atomics);
    shmemx_stats_enable(true);
    CHECK(!shmemx_cl_launch(queue, kernel, 1, &(size_t){3000}, NULL) && !clFinish(queue));
    shmem_barrier_all();
    CHECK(me || total == 7000L * size);
    shmemx_stats_read(&stats);
    bool proxied = getenv("CARPOOL_SHMEM_PROXY") || !is_mapped(0);
    CHECK(stats.atomics == 3000 && !stats.puts && stats.requests == (proxied ? 3000 : 0));
    CHECK((stats.packing_seconds > 0) == proxied && stats.packing_seconds < 100);
    shmemx_stats_reset();
    shmemx_stats_read(&stats);
    CHECK(!stats.atomics && !stats.packing_seconds);
}

/* The put must arrive although its kernel goes on to wait, with no quiet. */
CASE(opencl, a_waiting_grid_must_be_resident) {
    size_t most = shmemx_cl_max_groups(device);
    cl_kernel kernel = kernel_on("waits", word);
    CHECK(launch(kernel, most + 1, 2) == CL_INVALID_GLOBAL_WORK_SIZE);
    CHECK(shmemx_cl_launch(queue, kernel, 1, &(size_t){most + 1}, NULL));
    CHECK(!launch(kernel, most, 2));
    shmem_long_wait_until(word + 1, SHMEM_CMP_EQ, 1);
    shmem_long_p(word, 1, right);
    CHECK(!clFinish(queue));
}

/* That memory takes the proxy, although the rest of the same PE is mapped. */
CASE(opencl, a_fence_orders_memory_that_is_newer_than_the_kernel) {
    static long words[2];
    CHECK(!launch(kernel_on("fences", words), 1, 1));
    long *late = shmem_malloc(16 << 20);
    shmem_long_atomic_set(words, (long)(late + (1 << 20)), me);
    CHECK(!clFinish(queue) && !words[1]);
    shmem_free(late);
}

CASE(opencl, what_cannot_work_is_refused) {
    const char *ordinary = "kernel void k(global int *x) {}";
    cl_int error = 0;
    cl_kernel kernel = kernel_on("count", word);
    CHECK(shmemx_cl_set_arg(kernel, 1, &error) == CL_INVALID_ARG_VALUE);
    CHECK(shmemx_cl_set_arg(kernel, 0, word) == CL_INVALID_ARG_INDEX);
    CHECK(!shmemx_cl_build(context, device, "\nnonsense", NULL, &error));
    CHECK(error == CL_BUILD_PROGRAM_FAILURE);
    program = clCreateProgramWithSource(context, 1, &ordinary, NULL, NULL);
    CHECK(!clBuildProgram(program, 1, &device, NULL, NULL, NULL));
    CHECK(launch(clCreateKernel(program, "k", NULL), 1, 1) == CL_INVALID_KERNEL);
    hides_atomics = true;
    CHECK(!shmemx_cl_build(context, device, "", NULL, &error) && error == CL_INVALID_DEVICE);
}

/* A kernel that runs alone draws its tickets without an atomic. Here a second joins it: from
 * another queue, from the same one out of order, or as another work-group. A ticket drawn twice
 * loses an add. */
CASE(scripted, a_second_kernel_joins_one_that_was_alone) {
    open_device(small_source);
    cl_kernel kernel = kernel_on("joins", word);
    cl_queue_properties any_order[] = {CL_QUEUE_PROPERTIES, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE,
                                       0};
    cl_command_queue first = queue,
                     second = clCreateCommandQueueWithProperties(context, device, NULL, NULL);
    cl_command_queue both = clCreateCommandQueueWithProperties(context, device, any_order, NULL);
    cl_command_queue pairs[][2] = {{first, second}, {both, both}, {first, NULL}};
    EACH(round, 12) {
        cl_command_queue *pair = pairs[round % 3];
        word[1] = 0;
        queue = pair[0];
        CHECK(!launch(kernel, pair[1] ? 1 : 2, 1));
        shmem_long_wait_until(word + 1, SHMEM_CMP_GE, 1);
        queue = pair[1] ?: pair[0];
        CHECK(!pair[1] || !launch(kernel, 1, 1));
        CHECK(!clFinish(pair[0]) && !clFinish(queue));
        shmem_quiet();
        CHECK(word[0] == 0);
        usleep(2000); /* for the launches' callbacks, so that the next is alone */
    }
}

/* The launch is not waited for, so finalizing must do that. The total is checked after it. */
static long last_total;

static void check_last_total(void) {
    if (me == 0 && last_total != 40000L * size)
        _exit(97);
}

CASE(scripted, finalize_drains) {
    open_device(small_source);
    atexit(check_last_total);
    CHECK(!launch(kernel_on("count", &last_total), 5000, 8));
    shmem_finalize();
    exit(0);
}

/* Prints its pid once its kernel has ended, and waits for input. */
CASE(scripted, the_proxy_sleeps) {
    open_device(small_source);
    CHECK(!launch(kernel_on("count", word), 1, 8) && !clFinish(queue));
    dprintf(1, "%d\n", getpid());
    getchar();
}

static void finish_queue(void) {
    clFinish(queue);
    printf("the wait has ended\n");
}

/* PE 0's kernel waits for ever. PE 1 does what HOW says. */
CASE(scripted, a_kernel_fails) {
    const char *how = getenv("HOW");
    open_device(small_source);
    if (me == 0 || !how || !strcmp(how, "exit")) {
        CHECK(!launch(kernel_on("waits", word), 1, 1));
        shmem_long_wait_until(word + 1, SHMEM_CMP_GE, me);
        atexit(finish_queue);
        if (me)
            shmem_global_exit(3);
    } else {
        word[0] = strtol(how, NULL, 10);
        CHECK(!launch(kernel_on("errs", word), 100, 1));
    }
    clFinish(queue);
    pause();
}

/* After a first round together, each PE launches in turn, when PE 0 has said "next" and read a
 * byte. The kernels end only once all have begun. */
CASE(scripted, launch_in_turn) {
    static long order;
    open_device(small_source);
    cl_kernel kernel = kernel_on("waits", word);
    CHECK(!launch(kernel, 1, 1));
    shmem_long_wait_until(word + 1, SHMEM_CMP_EQ, 1);
    shmem_long_p(word, 1, me);
    clFinish(queue);
    shmem_barrier_all();
    word[0] = word[1] = 0;
    EACH(pe, size) {
        shmem_barrier_all();
        if (me == 0)
            order = dprintf(1, "next\n") + getchar();
        shmem_long_broadcast(SHMEM_TEAM_WORLD, &order, &order, 1, 0);
        CHECK(me != pe || !launch(kernel, 1, 1));
        if (me == (pe + 1) % size)
            shmem_long_wait_until(word + 1, SHMEM_CMP_EQ, 1);
    }
    shmem_long_p(word, 1, right);
    clFinish(queue);
}
