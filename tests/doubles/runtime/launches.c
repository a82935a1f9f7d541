/* The runtime's kernels, and the calls that nvcc's host code makes: see crt/host_runtime.h. The
 * driver is given each kernel's name, and no code. */
#include "base/util.h"
#include "runtime.h"

#include <pthread.h>
#include <stdlib.h>

typedef struct kernel {
    uint64_t stub; /* first, for the tree */
    const char *name;
    const void *image; /* of its source file */
    CUkernel loaded;
} kernel;

static void *kernels;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static _Thread_local struct {
    dim3 grid, block;
    size_t shared;
    cudaStream_t stream;
} configurations[8];
static _Thread_local int depth;

static int compare(const void *left, const void *right) {
    const kernel *a = left, *b = right;
    return (a->stub > b->stub) - (a->stub < b->stub);
}

static void add(const void *stub, const char *name, const void *image) {
    kernel *fresh = malloc(sizeof *fresh);
    if (!fresh)
        abort();
    *fresh = (kernel){(uintptr_t)stub, name, image, NULL};
    pthread_mutex_lock(&lock);
    kernel **node = tsearch(fresh, &kernels, compare);
    if (!node || *node != fresh)
        free(fresh);
    pthread_mutex_unlock(&lock);
}

typedef struct loading {
    const void *image;
    CUlibrary library;
    cudaError_t result;
} loading;

static void look_up(const void *node, VISIT visit, void *context) {
    kernel *each = *(kernel *const *)node;
    loading *file = context;
    if (each->image == file->image && !file->result && (visit == postorder || visit == leaf))
        file->result = DRIVER(cuLibraryGetKernel, &each->loaded, file->library, each->name);
}

/* As under lazy loading, the driver hears of a file at the first use of one of its kernels. */
static cudaError_t load(const void *stub, CUfunction *function) {
    cudaError_t result = runtime_enter();
    pthread_mutex_lock(&lock);
    kernel **node = tfind(&(kernel){.stub = (uintptr_t)stub}, &kernels, compare);
    if (!result && node && !(*node)->loaded) {
        loading file = {.image = (*node)->image};
        file.result =
            DRIVER(cuLibraryLoadData, &file.library, "\177ELF", NULL, NULL, 0, NULL, NULL, 0);
        twalk_r(kernels, look_up, &file);
        result = file.result;
    }
    CUkernel found = node ? (*node)->loaded : NULL;
    pthread_mutex_unlock(&lock);
    return runtime_note(result  ? result
                        : found ? DRIVER(cuKernelGetFunction, function, found)
                                : cudaErrorInvalidDeviceFunction);
}

cudaError_t cudaLaunchKernel(const void *stub, dim3 grid, dim3 block, void **arguments,
                             size_t shared, cudaStream_t stream) {
    CUfunction function = NULL;
    return load(stub, &function)
               ?: runtime_note(DRIVER(cuLaunchKernel, function, grid.x, grid.y, grid.z, block.x,
                                      block.y, block.z, (unsigned)shared, named(stream), arguments,
                                      NULL));
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *shape, const void *stub,
                                void **arguments) {
    return cudaLaunchKernel(stub, shape->gridDim, shape->blockDim, arguments,
                            shape->dynamicSmemBytes, shape->stream);
}

cudaError_t cudaLaunchCooperativeKernel(const void *stub, dim3 grid, dim3 block, void **arguments,
                                        size_t shared, cudaStream_t stream) {
    return cudaLaunchKernel(stub, grid, block, arguments, shared, stream);
}

cudaError_t cudaGetFuncBySymbol(cudaFunction_t *function, const void *stub) {
    return load(stub, function);
}

/* No kernel would read it. */
cudaError_t cudaMemcpyToSymbol(const void *symbol, const void *from, size_t size, size_t offset,
                               enum cudaMemcpyKind kind) {
    (void)symbol, (void)from, (void)size, (void)offset, (void)kind;
    return runtime_enter();
}

cudaError_t runtime_launch_named(const char *name, cudaStream_t stream) {
    add(name, name, name);
    return cudaLaunchKernel(name, (dim3){1, 1, 1}, (dim3){1, 1, 1}, NULL, 0, stream);
}

cudaError_t cudaFuncSetAttribute(const void *stub, enum cudaFuncAttribute name, int value) {
    CUfunction function = NULL;
    return load(stub, &function)
               ?: CALL(cuFuncSetAttribute, function, (CUfunction_attribute)name, value);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *all, const void *stub) {
    CUfunction function = NULL;
    *all = (struct cudaFuncAttributes){.numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
    return load(stub, &function)
               ?: CALL(cuFuncGetAttribute, &all->maxThreadsPerBlock,
                       CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *stub,
                                                          int threads, size_t shared) {
    (void)stub, (void)threads, (void)shared;
    return cudaDeviceGetAttribute(blocks, cudaDevAttrMaxBlocksPerMultiprocessor, 0);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *stub,
                                                                   int threads, size_t shared,
                                                                   unsigned flags) {
    (void)flags;
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, stub, threads, shared);
}

// NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp): they are nvcc's names

/* Trailing parameters that have no use here are left out of these. */
void **__cudaRegisterFatBinary(void *image) {
    return image;
}

void __cudaRegisterFatBinaryEnd(void) {
}

void __cudaUnregisterFatBinary(void) {
}

char __cudaInitModule(void) {
    return 1;
}

void __cudaRegisterVar(void) {
}

void __cudaRegisterManagedVar(void) {
}

void __cudaRegisterFunction(void **image, const char *stub, char *code, const char *name) {
    (void)code;
    add(stub, name, image);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    configurations[depth++] = (__typeof__(*configurations)){grid, block, shared, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared,
                                       cudaStream_t *stream) {
    depth--;
    *grid = configurations[depth].grid;
    *block = configurations[depth].block;
    *shared = configurations[depth].shared;
    *stream = configurations[depth].stream;
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t *handle, const void *stub) {
    *handle = (cudaKernel_t)stub;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t handle, dim3 grid, dim3 block, void **arguments,
                               size_t shared, cudaStream_t stream) {
    return cudaLaunchKernel(handle, grid, block, arguments, shared, stream);
}

// NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp)
