/* The double's modules, libraries, launches and default streams. What it loads is never
 * freed. With CARPOOL_DOUBLE_OLD set, it cannot compile a guard, and for a library says so late.
 * With CARPOOL_DOUBLE_MISREADS set to "OLD|NEW", it reads NEW for each OLD in the PTX that it
 * loads, so that a test can show that a fault there would be caught. */
#include "cuda_double.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct CUmod_st {
    SLIST_ENTRY(CUmod_st) link;
    SLIST_HEAD(, CUfunc_st) functions;
    char *text;     /* NULL for machine code, whose kernels do nothing */
    listing *words; /* once a kernel has been looked up */
    bool compiles;
};

struct CUfunc_st {
    SLIST_ENTRY(CUfunc_st) link;
    char name[256];
    CUmodule module;
    routine *routine;
    bool is_loaded;
    int attributes[CU_FUNC_ATTRIBUTE_MAX];
};

static SLIST_HEAD(, CUmod_st) modules;

card_stream *stream_for(CUstream stream) {
    static card_stream *legacy[CARDS];
    static _Thread_local card_stream *own[CARDS];
    if (stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD)
        return (card_stream *)stream;
    card_stream **place = &(stream == CU_STREAM_LEGACY ? legacy : own)[current()];
    if (!*place)
        card_stream_create(current(), place);
    return *place;
}

/* NEW is padded with spaces to the length of OLD. */
static void misread(char *text, const char *change) {
    size_t length = strcspn(change, "|");
    const char *replacement = change + length + 1;
    if (!length || !change[length] || strlen(replacement) > length)
        abort();
    for (char *at = text; (at = memmem(at, strlen(at), change, length)); at += length)
        memcpy(memset(at, ' ', length), replacement, strnlen(replacement, length));
}

/* Text goes to the file "module.ptx", for a test to assemble. The sweeps make the C library's
 * allocations fail here. */
static verdict load(CUmodule *module, const char *image) {
    CUmodule fresh = *module = calloc(1, sizeof *fresh);
    if (!fresh)
        abort();
    SLIST_INSERT_HEAD(&modules, fresh, link);
    if (strstr(image, ".version") &&
        !((fresh->text = strdup(image)) && card_note("module.ptx", "we", image)))
        return CARD_NO_MEMORY;
    const char *change = getenv("CARPOOL_DOUBLE_MISREADS");
    if (fresh->text && change)
        misread(fresh->text, change);
    fresh->compiles = !getenv("CARPOOL_DOUBLE_OLD") || !strstr(image, "carpool_guard");
    return CARD_OK;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    return IN_CONTEXT(CARD_CALL(load(module, image)))
               ?: (*module)->compiles ? CUDA_SUCCESS
                                      : CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *options,
                           void **values, unsigned count, CUlibraryOption *more, void **more_values,
                           unsigned more_count) {
    (void)options, (void)values, (void)count, (void)more, (void)more_values, (void)more_count;
    return code(CARD_CALL(load((CUmodule *)library, image)));
}

CUresult cuModuleUnload(CUmodule module) {
    return code(REQUIRE(module, CARD_OK));
}

CUresult cuLibraryUnload(CUlibrary library) {
    return cuModuleUnload((CUmodule)library);
}

static verdict find(CUfunction *function, CUmodule module, const char *name) {
    CUfunction each = SLIST_FIRST(&module->functions);
    while (each && strncmp(each->name, name, sizeof each->name - 1) != 0)
        each = SLIST_NEXT(each, link);
    if (!each) {
        if (module->text && !module->words)
            module->words = listing_read(module->text);
        routine *routine = module->words ? routine_read(module->words, name) : NULL;
        if ((module->text && !routine) || !(each = calloc(1, sizeof *each)))
            return CARD_FAULT;
        snprintf(each->name, sizeof each->name, "%s", name);
        each->module = module;
        each->routine = routine;
        each->attributes[CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES] = 48 << 10;
        each->attributes[CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = 1024;
        SLIST_INSERT_HEAD(&module->functions, each, link);
    }
    *function = each;
    return CARD_OK;
}

static CUfunction function_of(const void *handle) {
    return as_pointer((uintptr_t)handle & ~(uintptr_t)1);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return IN_CONTEXT(CARD_CALL(find(function, (CUmodule)function_of(module), name)))
               ?: cuFuncLoad(*function);
}

CUresult cuFuncLoad(CUfunction function) {
    function->is_loaded = true;
    return IN_CONTEXT(CARD_OK);
}

CUresult cuFuncGetModule(CUmodule *module, CUfunction function) {
    *module = function->module;
    return CUDA_SUCCESS;
}

/* Those that have been looked up. */
CUresult cuModuleGetFunctionCount(unsigned *count, CUmodule module) {
    *count = 0;
    for (CUfunction each = SLIST_FIRST(&module->functions); each; each = SLIST_NEXT(each, link))
        ++*count;
    return CUDA_SUCCESS;
}

CUresult cuModuleEnumerateFunctions(CUfunction *functions, unsigned count, CUmodule module) {
    for (CUfunction each = SLIST_FIRST(&module->functions); each && count;
         each = SLIST_NEXT(each, link))
        functions[--count] = each;
    return CUDA_SUCCESS;
}

/* The handle of a kernel, and that of a library's module, is the other's plus one. */
CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    CUfunction function = NULL;
    CUresult result = code(CARD_CALL(find(&function, (CUmodule)library, name)));
    *kernel = as_pointer((uintptr_t)function + 1);
    return result;
}

CUresult cuLibraryGetModule(CUmodule *module, CUlibrary library) {
    *module = as_pointer((uintptr_t)library + 1);
    return IN_CONTEXT(CARD_OK);
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
    *function = function_of(kernel);
    return IN_CONTEXT(REQUIRE((uintptr_t)kernel % 2, CARD_OK));
}

CUresult cuKernelGetAttribute(int *value, CUfunction_attribute attribute, CUkernel kernel,
                              CUdevice device) {
    *value = function_of(kernel)->attributes[attribute];
    return !function_of(kernel)->module->compiles
               ? CUDA_ERROR_UNSUPPORTED_PTX_VERSION
               : code(REQUIRE((uintptr_t)kernel % 2 && device >= DEVICE_BASE, CARD_OK));
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = function_of(function)->attributes[attribute];
    return code(REQUIRE(function == function_of(function), CARD_OK));
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    function_of(function)->attributes[attribute] = value;
    return code(REQUIRE(function == function_of(function), CARD_OK));
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t *offset, size_t *size) {
    return routine_parameter(function->routine, index, offset, size) ? CUDA_SUCCESS
                                                                     : CUDA_ERROR_INVALID_VALUE;
}

/* Each kernel's name goes to the file "launches"; and to "lazy" if the launch had to load it, which
 * a real driver does only once running kernels have ended. "grids" gets its blocks along x. */
verdict kernel_start(card_stream *stream, const command *job) {
    char blocks[16];
    snprintf(blocks, sizeof blocks, "%u", job->shape.grid[0]);
    if (!card_note("launches", "ae", job->function->name) || !card_note("grids", "ae", blocks) ||
        (!job->function->is_loaded && !card_note("lazy", "ae", job->function->name)))
        abort();
    job->function->is_loaded = true;
    if (job->function->routine)
        card_queue_task(stream, execution_step,
                        execution_start(job->function->routine, job->shape, job->parameters));
    return CARD_OK;
}

static verdict take_launch(const CUlaunchConfig *shape, CUfunction function, void **arguments,
                           void **extra) {
    card_stream *stream = stream_for(shape->hStream);
    command job = {COMMAND_LAUNCH, .function = function,
                   .shape = {{shape->gridDimX, shape->gridDimY, shape->gridDimZ},
                             {shape->blockDimX, shape->blockDimY, shape->blockDimZ},
                             shape->sharedMemBytes}};
    if (!function->module->compiles ||
        (int)shape->sharedMemBytes >
            function->attributes[CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES])
        return card_violation("a kernel has been compiled, and allowed its shared memory");
    size_t offset = 0, size = 0;
    for (size_t i = 0; function->routine && routine_parameter(function->routine, i, &offset, &size);
         i++)
        memcpy(job.parameters + offset, extra ? (char *)extra[1] + offset : arguments[i], size);
    if (extra && function->routine && *(size_t *)extra[3] != offset + size)
        return card_violation("a buffer of parameters has their size");
    return command_give(stream, &job);
}

static CUresult launch_on(CUstream unnamed, CUlaunchConfig shape, CUfunction function,
                          void **arguments, void **extra) {
    shape.hStream = shape.hStream ? shape.hStream : unnamed;
    return !function ? CUDA_ERROR_INVALID_HANDLE
                     : IN_CONTEXT(
                           CARD_CALL(take_launch(&shape, function_of(function), arguments, extra)));
}

#define SHAPE_PARAMETERS                                                                           \
    unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x, unsigned y, unsigned z,         \
        unsigned shared, CUstream stream
#define SHAPE ((CUlaunchConfig){grid_x, grid_y, grid_z, x, y, z, shared, stream, NULL, 0})

CUresult cuLaunchKernel(CUfunction function, SHAPE_PARAMETERS, void **arguments, void **extra) {
    return launch_on(CU_STREAM_LEGACY, SHAPE, function, arguments, extra);
}

CUresult cuLaunchKernel_ptsz(CUfunction function, SHAPE_PARAMETERS, void **arguments,
                             void **extra) {
    return launch_on(CU_STREAM_PER_THREAD, SHAPE, function, arguments, extra);
}

CUresult cuLaunchCooperativeKernel(CUfunction function, SHAPE_PARAMETERS, void **arguments) {
    return launch_on(CU_STREAM_LEGACY, SHAPE, function, arguments, NULL);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *shape, CUfunction function, void **arguments,
                          void **extra) {
    return launch_on(CU_STREAM_LEGACY, *shape, function, arguments, extra);
}
