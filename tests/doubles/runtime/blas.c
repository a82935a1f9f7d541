/* The cuBLAS calls of PyTorch's matrix products. Each product is recorded as a launch on its
 * stream. Trailing parameters that have no use here are left out, so cuBLAS's header is not
 * included. */
#include "runtime.h"

#include <stdlib.h>
#include <string.h>

#define EXECUTION_FAILED 13
#define HEURISTIC_BYTES 96 /* a cublasLtMatmulHeuristicResult_t */

typedef struct handle {
    cudaStream_t stream;
    int math_mode, pointer_mode;
} handle;

static int create(void **made) {
    if (!(*made = calloc(1, sizeof(handle))))
        abort();
    return 0;
}

static int destroy(void *made) {
    free(made);
    return 0;
}

static int ignore(void) {
    return 0;
}

static int multiply(const handle *handle) {
    return runtime_launch_named("cublas_product", handle->stream) ? EXECUTION_FAILED : 0;
}

#define SAME_AS(function, name)                                                                    \
    __typeof__(function) name __attribute__((alias(#function))) // NOLINT

SAME_AS(create, cublasCreate_v2);
SAME_AS(create, cublasLtCreate);
SAME_AS(create, cublasLtMatmulDescCreate);
SAME_AS(create, cublasLtMatmulPreferenceCreate);
SAME_AS(create, cublasLtMatrixLayoutCreate);
SAME_AS(destroy, cublasDestroy_v2);
SAME_AS(destroy, cublasLtDestroy);
SAME_AS(destroy, cublasLtMatmulDescDestroy);
SAME_AS(destroy, cublasLtMatmulPreferenceDestroy);
SAME_AS(destroy, cublasLtMatrixLayoutDestroy);
SAME_AS(ignore, cublasSetWorkspace_v2);
SAME_AS(ignore, cublasLtMatmulDescSetAttribute);
SAME_AS(ignore, cublasLtMatmulPreferenceSetAttribute);
SAME_AS(ignore, cublasLtMatrixLayoutSetAttribute);
SAME_AS(multiply, cublasSdot_v2);
SAME_AS(multiply, cublasDotEx);
SAME_AS(multiply, cublasSgemv_v2);
SAME_AS(multiply, cublasDgemv_v2);
SAME_AS(multiply, cublasSgemm_v2);
SAME_AS(multiply, cublasDgemm_v2);
SAME_AS(multiply, cublasSgemmEx);
SAME_AS(multiply, cublasGemmEx);
SAME_AS(multiply, cublasSgemmStridedBatched);
SAME_AS(multiply, cublasDgemmStridedBatched);
SAME_AS(multiply, cublasGemmStridedBatchedEx);

int cublasSetStream_v2(handle *handle, cudaStream_t stream) {
    handle->stream = stream;
    return 0;
}

int cublasSetMathMode(handle *handle, int mode) {
    handle->math_mode = mode;
    return 0;
}

int cublasGetMathMode(const handle *handle, int *mode) {
    *mode = handle->math_mode;
    return 0;
}

int cublasSetPointerMode_v2(handle *handle, int mode) {
    handle->pointer_mode = mode;
    return 0;
}

int cublasGetPointerMode_v2(const handle *handle, int *mode) {
    *mode = handle->pointer_mode;
    return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                   void *d, void *preference, int wanted, void *results,
                                   int *found) {
    (void)handle, (void)operation, (void)a, (void)b, (void)c, (void)d, (void)preference;
    *found = wanted > 0;
    memset(results, 0, (size_t)*found * HEURISTIC_BYTES);
    return 0;
}

int cublasLtMatmul(void *unused, void *operation, void *alpha, void *a, void *a_layout, void *b,
                   void *b_layout, void *beta, void *c, void *c_layout, void *d, void *d_layout,
                   void *algorithm, void *workspace, size_t workspace_size, cudaStream_t stream) {
    (void)unused, (void)operation, (void)alpha, (void)a, (void)a_layout, (void)b, (void)b_layout;
    (void)beta, (void)c, (void)c_layout, (void)d, (void)d_layout, (void)algorithm, (void)workspace;
    (void)workspace_size;
    return multiply(&(handle){.stream = stream});
}
