/* An ordinary OpenCL program, for the benchmark of preemption. It knows nothing of Carpool.
 *
 *   bench_kernels GROUPS ROUNDS
 *
 * It reads orders, "COUNT PERIOD": launch and await COUNT kernels, one every PERIOD microseconds. A
 * COUNT of 0 goes on until the next line, and a PERIOD of -1 awaits only the last. It answers with
 * a line of each one's start and end, once it has checked every result. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define GROUP 64
#define FACTOR 1664525U
#define TERM 1013904223U

/* Each item has its own count of rounds, or a guard's barrier would let PoCL vectorise the loop. */
static const char *source =
    "kernel void work(global uint *values, global const uint *rounds) {\n"
    "    size_t i = get_global_id(0);\n"
    "    uint x = values[i];\n"
    "    for (uint n = rounds[i]; n; n--)\n"
    "        x = x * 1664525u + 1013904223u;\n"
    "    values[i] = x;\n"
    "}\n"
    "kernel void empty(global uint *values, global const uint *rounds) {}\n";

static cl_command_queue queue;
static cl_kernel kernel;
static cl_mem values;
static size_t items;
static uint32_t rounds;
static uint64_t launches;

static void check(cl_int result, const char *what) {
    if (result) {
        fprintf(stderr, "%s: %d\n", what, result);
        exit(1);
    }
}

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static uint32_t rounds_of(size_t item) {
    return rounds ? rounds + item % 2 : 0;
}

static void set_up(void) {
    cl_platform_id platform = NULL;
    cl_device_id device = NULL;
    check(clGetPlatformIDs(1, &platform, NULL), "no platform");
    check(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL), "no device");
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    queue = clCreateCommandQueue(context, device, 0, NULL);
    cl_program program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
    check(clBuildProgram(program, 1, &device, "", NULL, NULL), "build");
    kernel = clCreateKernel(program, rounds ? "work" : "empty", NULL);
    uint32_t *words = malloc(items * sizeof *words);
    check(!words, "no memory");
    for (cl_uint argument = 0; argument < 2; argument++) {
        for (size_t i = 0; i < items; i++)
            words[i] = argument ? rounds_of(i) : (uint32_t)i;
        cl_mem buffer =
            clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, items * sizeof *words, words, NULL);
        check(clSetKernelArg(kernel, argument, sizeof(cl_mem), &buffer), "argument");
        values = argument ? values : buffer;
    }
    free(words);
}

/* Many rounds are one multiplication and one addition, found by squaring. */
static void verify(void) {
    uint32_t *words = malloc(items * sizeof *words);
    check(!words, "no memory");
    check(
        clEnqueueReadBuffer(queue, values, CL_TRUE, 0, items * sizeof *words, words, 0, NULL, NULL),
        "read");
    for (size_t parity = 0; parity < 2; parity++) {
        uint32_t factor = 1, term = 0, f = FACTOR, t = TERM;
        for (uint64_t n = launches * rounds_of(parity); n; n /= 2, t += t * f, f *= f) {
            term = n % 2 ? term * f + t : term;
            factor *= n % 2 ? f : 1;
        }
        for (size_t i = parity; i < items; i += 2)
            check(words[i] != (uint32_t)i * factor + term, "a wrong result");
    }
    free(words);
}

static void obey(long count, long period) {
    int64_t due = now(), began = due;
    for (long i = 0; count ? i < count : !poll(&(struct pollfd){.events = POLLIN}, 1, 0); i++) {
        if (period > 0) {
            due = now() > due + period * 1000 ? now() : due + period * 1000;
            clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME,
                            &(struct timespec){due / 1000000000, due % 1000000000}, NULL);
        }
        began = period < 0 ? began : now();
        check(
            clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &items, &(size_t){GROUP}, 0, NULL, NULL),
            "launch");
        launches++;
        if (period < 0 && i + 1 < count)
            continue;
        check(clFinish(queue), "finish");
        printf("%lld %lld ", (long long)began, (long long)now());
    }
}

int main(int count, char **words) {
    check(count != 3, "give GROUPS and ROUNDS");
    items = strtoul(words[1], NULL, 10) * GROUP;
    rounds = strtoul(words[2], NULL, 10);
    check(!items, "no work-groups");
    setvbuf(stdin, NULL, _IONBF, 0);
    setvbuf(stdout, NULL, _IOFBF, 1 << 20);
    set_up();
    for (char line[64], *rest = NULL; fgets(line, sizeof line, stdin);) {
        long launches_wanted = strtol(line, &rest, 10);
        if (rest == line) /* it only ended the order before */
            continue;
        obey(launches_wanted, strtol(rest, NULL, 10));
        verify();
        puts("");
        fflush(stdout);
    }
    return 0;
}
