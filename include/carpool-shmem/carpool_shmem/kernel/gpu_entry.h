/* What shmemx_gpu.h calls in the library. Programs have these compiled in, but do not call them. */
#ifndef CARPOOL_SHMEM_KERNEL_GPU_ENTRY_H
#define CARPOOL_SHMEM_KERNEL_GPU_ENTRY_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* It is told the device's address of the default context, and gives 0. */
typedef struct carpool_gpu_listener {
    struct carpool_gpu_listener *next;
    int (*tell)(void *context);
} carpool_gpu_listener;

void carpool_shmem_gpu_listen(carpool_gpu_listener *listener, int begins);

/* `tick` is the seconds in one of the kernels' clock. */
int carpool_shmem_gpu_open(int layout, const char *kind, int ordinal, size_t heap_size,
                           double tick);

/* The PEs that use this one's card. */
int carpool_shmem_gpu_sharers(void);

#ifdef __cplusplus
}
#endif

#endif
