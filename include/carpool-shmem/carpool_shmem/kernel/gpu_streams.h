/* Host calls that take effect in a stream's order. A put or a get is a kernel with as many blocks
 * as its size can use, and each of the others has one. They are templates so that a file has only
 * the kernels that it uses. */
#ifndef CARPOOL_SHMEM_KERNEL_GPU_STREAMS_H
#define CARPOOL_SHMEM_KERNEL_GPU_STREAMS_H

#define CARPOOL_BYTES_OF_A_BLOCK 16384

template <typename Call, typename... Arguments>
static __global__ void carpool_stream_kernel(Arguments... arguments) {
    Call::run(arguments...);
}

/* 'carpool run' starts the PEs' cooperative launches together, so only collectives are. */
template <typename Call, typename... Arguments>
static shmemx_gpu_error_t carpool_on_stream(unsigned blocks, bool is_collective,
                                            shmemx_gpu_stream_t stream, Arguments... arguments) {
    void *addresses[] = {&arguments..., nullptr};
    const void *kernel = (const void *)carpool_stream_kernel<Call, Arguments...>;
    return is_collective
               ? CARPOOL_GPU(LaunchCooperativeKernel)(kernel, dim3(blocks), dim3(256), addresses, 0,
                                                      stream)
               : CARPOOL_GPU(LaunchKernel)(kernel, dim3(blocks), dim3(256), addresses, 0, stream);
}

/* Every thread of the grid does its part. What is not mapped is one request, which for a put with
 * a signal is left to carpool_call_signal. */
struct carpool_call_move {
    static __device__ void run(int kind, carpool_word remote, carpool_word own, carpool_word size,
                               int pe, bool precedes_signal) {
        const carpool_ctx ctx = carpool_default_context;
        unsigned rank = blockIdx.x * blockDim.x + threadIdx.x;
        pe = carpool_member(ctx, ctx->team, pe);
        if (rank == 0 && !precedes_signal)
            carpool_count(ctx, kind == CARPOOL_ASK_PUT ? CARPOOL_PUTS : CARPOOL_GETS, 1);
        if (!precedes_signal || carpool_locate(ctx, remote, size, pe, 0))
            carpool_move(ctx, kind, remote, own, size, pe, 1, rank, gridDim.x * blockDim.x);
    }
};

/* A put with a signal. If `is_moved`, the kernel before it has copied what is mapped. */
struct carpool_call_signal {
    static __device__ void run(carpool_word dest, carpool_word source, carpool_word size,
                               carpool_word signal, carpool_word value, int sig_op, int pe,
                               bool is_moved) {
        const carpool_ctx ctx = carpool_default_context;
        if (!is_moved)
            carpool_put_signal(ctx, CARPOOL_GROUP, dest, source, size, signal, value, sig_op, pe,
                               1);
        else if (threadIdx.x == 0)
            carpool_signal(ctx, dest, source, size, signal, value, sig_op,
                           carpool_member(ctx, ctx->team, pe), 1);
    }
};

/* A size that overflows is refused as not symmetric. */
static inline carpool_word carpool_stream_bytes(size_t count, size_t width) {
    return count > ~(size_t)0 / width ? ~(carpool_word)0 : count * width;
}

/* The most is about what a large card has resident at once. */
static inline unsigned carpool_blocks_for(carpool_word size) {
    carpool_word blocks = size / CARPOOL_BYTES_OF_A_BLOCK + 1;
    return blocks < 1024 ? (unsigned)blocks : 1024;
}

template <typename Call>
static shmemx_gpu_error_t carpool_move_on_stream(int kind, const void *remote, const void *own,
                                                 carpool_word size, int pe, bool precedes_signal,
                                                 shmemx_gpu_stream_t stream) {
    return carpool_on_stream<Call>(carpool_blocks_for(size), false, stream, kind,
                                   (carpool_word)remote, (carpool_word)own, size, pe,
                                   precedes_signal);
}

template <typename Move, typename Signal>
static shmemx_gpu_error_t
carpool_signal_on_stream(void *dest, const void *source, carpool_word size, uint64_t *signal,
                         carpool_word value, int sig_op, int pe, shmemx_gpu_stream_t stream) {
    bool is_wide = carpool_blocks_for(size) > 2;
    shmemx_gpu_error_t result =
        is_wide
            ? carpool_move_on_stream<Move>(CARPOOL_ASK_PUT, dest, source, size, pe, true, stream)
            : CARPOOL_GPU(Success);
    return result != CARPOOL_GPU(Success)
               ? result
               : carpool_on_stream<Signal>(1, false, stream, (carpool_word)dest,
                                           (carpool_word)source, size, (carpool_word)signal, value,
                                           sig_op, pe, is_wide);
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
        return carpool_on_stream<Call>(1, is_collective, stream CARPOOL_OPEN arguments); \
    }

#define CARPOOL_MOVE_ON_STREAM(name, T, width, kind, remote, own) \
    template <typename Call = carpool_call_move> static shmemx_gpu_error_t \
    shmemx##name##_on_stream(T *dest, const T *source, size_t nelems, int pe, \
                             shmemx_gpu_stream_t stream) { \
        return carpool_move_on_stream<Call>(kind, remote, own, carpool_stream_bytes(nelems, width), \
                                            pe, false, stream); \
    }
#define CARPOOL_MOVES_ON_STREAM(put, get, T, width) \
    CARPOOL_MOVE_ON_STREAM(put, T, width, CARPOOL_ASK_PUT, dest, source) \
    CARPOOL_MOVE_ON_STREAM(get, T, width, CARPOOL_ASK_GET, source, dest) \
    template <typename Move = carpool_call_move, typename Signal = carpool_call_signal> \
    static shmemx_gpu_error_t \
    shmemx##put##_signal_on_stream(T *dest, const T *source, size_t nelems, uint64_t *sig_addr, \
                                   uint64_t signal, int sig_op, int pe, shmemx_gpu_stream_t stream) { \
        return carpool_signal_on_stream<Move, Signal>(dest, source, carpool_stream_bytes(nelems, width), \
                                                      sig_addr, signal, sig_op, pe, stream); \
    }
#define CARPOOL_TEAM_ON_STREAM(name, T) \
    CARPOOL_ON_STREAM(name, true, (shmem_team_t team, T *dest, const T *source, size_t nelems,), \
                      (, team, dest, source, nelems))
#define CARPOOL_EXCHANGES_ON_STREAM(N, suffix, T) \
    CARPOOL_ON_STREAM(N##_broadcast##suffix, true, \
                      (shmem_team_t team, T *dest, const T *source, size_t nelems, int root,), \
                      (, team, dest, source, nelems, root)) \
    CARPOOL_TEAM_ON_STREAM(N##_fcollect##suffix, T) CARPOOL_TEAM_ON_STREAM(N##_alltoall##suffix, T)
#define CARPOOL_TYPED_ON_STREAM(T, N) \
    CARPOOL_MOVES_ON_STREAM(N##_put, N##_get, T, sizeof(T)) CARPOOL_EXCHANGES_ON_STREAM(N, , T) \
    CARPOOL_TEAM_ON_STREAM(N##_sum_reduce, T) CARPOOL_TEAM_ON_STREAM(N##_prod_reduce, T) \
    CARPOOL_TEAM_ON_STREAM(N##_max_reduce, T) CARPOOL_TEAM_ON_STREAM(N##_min_reduce, T)

CARPOOL_KERNEL_TYPES(CARPOOL_TYPED_ON_STREAM)
CARPOOL_MOVES_ON_STREAM(_putmem, _getmem, void, 1)
CARPOOL_EXCHANGES_ON_STREAM(, mem, void)
CARPOOL_ON_STREAM(_signal_wait_until, false, (uint64_t *sig_addr, int cmp, uint64_t cmp_value,),
                  (, sig_addr, cmp, cmp_value))
CARPOOL_ON_STREAM(_quiet, false, (), ())
CARPOOL_ON_STREAM(_barrier_all, true, (), ())
CARPOOL_ON_STREAM(_team_sync, true, (shmem_team_t team,), (, team))
/* clang-format on */

#endif
