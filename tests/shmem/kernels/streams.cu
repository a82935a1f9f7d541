// Launches what a stream-ordered exchange takes, for a test to see on the double.
#include <shmemx_gpu.h>

__global__ void compute(char *bytes) {
    bytes[threadIdx.x]++;
}

int main() {
    const size_t size = 16 << 20;
    shmem_init();
    if (shmemx_gpu_init(3 * size))
        return 1;
    char *bytes = (char *)shmemx_gpu_malloc(2 * size);
    uint64_t *signal = (uint64_t *)shmemx_gpu_malloc(8);
    shmemx_signal_wait_until_on_stream(signal, SHMEM_CMP_EQ, 1, 0);
    compute<<<3, 1>>>(bytes);
    shmemx_putmem_on_stream(bytes, bytes + size, 8, 0, 0);
    shmemx_putmem_on_stream(bytes, bytes + size, size, 0, 0);
    shmemx_float_get_on_stream((float *)bytes, (float *)(bytes + size), size / 16, 0, 0);
    shmemx_putmem_signal_on_stream(bytes, bytes + size, size, signal, 1, SHMEM_SIGNAL_SET, 0, 0);
    int status = cudaGetLastError();
    shmem_finalize();
    return status;
}
