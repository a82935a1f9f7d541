/* Host calls that take effect in a stream's order. Each is a kernel of one block. They are
 * templates so that a file has only the kernels that it uses. */
#ifndef CARPOOL_SHMEM_KERNEL_GPU_STREAMS_H
#define CARPOOL_SHMEM_KERNEL_GPU_STREAMS_H

template <typename Call, typename... Arguments>
static __global__ void carpool_stream_kernel(Arguments... arguments) {
    Call::run(arguments...);
}

/* 'carpool run' starts the PEs' cooperative launches together, so only collectives are. */
template <typename Call, typename... Arguments>
static shmemx_gpu_error_t carpool_on_stream(bool is_collective, shmemx_gpu_stream_t stream,
                                            Arguments... arguments) {
    void *addresses[] = {&arguments..., nullptr};
    const void *kernel = (const void *)carpool_stream_kernel<Call, Arguments...>;
    return is_collective
               ? CARPOOL_GPU(LaunchCooperativeKernel)(kernel, dim3(1), dim3(256), addresses, 0,
                                                      stream)
               : CARPOOL_GPU(LaunchKernel)(kernel, dim3(1), dim3(256), addresses, 0, stream);
}

/* clang-format off */
#define CARPOOL_ON_STREAM(name, is_collective, parameters, arguments) \
    struct carpool_call##name { \
        template <typename... Arguments> static __device__ void run(Arguments... given) { \
            shmemx##name##_block(given...); \
        } \
    }; \
    template <typename Call = carpool_call##name> static shmemx_gpu_error_t \
    shmemx##name##_on_stream(CARPOOL_OPEN parameters shmemx_gpu_stream_t stream) { \
        return carpool_on_stream<Call>(is_collective, stream CARPOOL_OPEN arguments); \
    }

#define CARPOOL_MOVE_ON_STREAM(name, T) \
    CARPOOL_ON_STREAM(name, false, (T *dest, const T *source, size_t nelems, int pe,), \
                      (, dest, source, nelems, pe))
#define CARPOOL_MOVES_ON_STREAM(put, get, T) \
    CARPOOL_MOVE_ON_STREAM(put, T) CARPOOL_MOVE_ON_STREAM(get, T) \
    CARPOOL_ON_STREAM(put##_signal, false, (T *dest, const T *source, size_t nelems, \
                      uint64_t *sig_addr, uint64_t signal, int sig_op, int pe,), \
                      (, dest, source, nelems, sig_addr, signal, sig_op, pe))
#define CARPOOL_TEAM_ON_STREAM(name, T) \
    CARPOOL_ON_STREAM(name, true, (shmem_team_t team, T *dest, const T *source, size_t nelems,), \
                      (, team, dest, source, nelems))
#define CARPOOL_EXCHANGES_ON_STREAM(N, suffix, T) \
    CARPOOL_ON_STREAM(N##_broadcast##suffix, true, \
                      (shmem_team_t team, T *dest, const T *source, size_t nelems, int root,), \
                      (, team, dest, source, nelems, root)) \
    CARPOOL_TEAM_ON_STREAM(N##_fcollect##suffix, T) CARPOOL_TEAM_ON_STREAM(N##_alltoall##suffix, T)
#define CARPOOL_TYPED_ON_STREAM(T, N) \
    CARPOOL_MOVES_ON_STREAM(N##_put, N##_get, T) CARPOOL_EXCHANGES_ON_STREAM(N, , T) \
    CARPOOL_TEAM_ON_STREAM(N##_sum_reduce, T) CARPOOL_TEAM_ON_STREAM(N##_prod_reduce, T) \
    CARPOOL_TEAM_ON_STREAM(N##_max_reduce, T) CARPOOL_TEAM_ON_STREAM(N##_min_reduce, T)

CARPOOL_KERNEL_TYPES(CARPOOL_TYPED_ON_STREAM)
CARPOOL_MOVES_ON_STREAM(_putmem, _getmem, void)
CARPOOL_EXCHANGES_ON_STREAM(, mem, void)
CARPOOL_ON_STREAM(_signal_wait_until, false, (uint64_t *sig_addr, int cmp, uint64_t cmp_value,),
                  (, sig_addr, cmp, cmp_value))
CARPOOL_ON_STREAM(_quiet, false, (), ())
CARPOOL_ON_STREAM(_barrier_all, true, (), ())
CARPOOL_ON_STREAM(_team_sync, true, (shmem_team_t team,), (, team))
/* clang-format on */

#endif
