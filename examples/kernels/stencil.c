/* Heat on a ring of tiles. One kernel runs every step, and exchanges the halos itself.
 *
 *     carpool-oshcc stencil.c -lOpenCL -o stencil && carpool-oshrun -np 2 ./stencil */
#include "device.h"

#include <stdlib.h>

#define ROWS 16
#define WIDTH 64
#define STEPS 200

/* A tile has a halo row above and below, and two copies that the steps alternate between. So a
 * neighbour that is a step ahead writes into the copy that nobody reads. */
// clang-format off
static const char source[] = TEXT(
    kernel void stencil(shmem_ctx_t ctx, global float *tiles, global ulong *arrived) {
        int me = shmemx_ctx_my_pe(ctx), size = shmemx_ctx_n_pes(ctx), x = get_local_id(0);
        for (int step = 0; step < STEPS; step++) {
            global float *old = tiles + step % 2 * (ROWS + 2) * WIDTH;
            global float *new = tiles + (step + 1) % 2 * (ROWS + 2) * WIDTH;
            shmemx_ctx_float_put_signal_work_group(ctx, old, old + ROWS * WIDTH, WIDTH, arrived,
                                                   step + 1, SHMEM_SIGNAL_SET, (me + 1) % size);
            shmemx_ctx_float_put_signal_work_group(ctx, old + (ROWS + 1) * WIDTH, old + WIDTH, WIDTH,
                                                   arrived + 1, step + 1, SHMEM_SIGNAL_SET,
                                                   (me + size - 1) % size);
            shmemx_ctx_signal_wait_until_work_group(ctx, arrived, SHMEM_CMP_GT, step);
            shmemx_ctx_signal_wait_until_work_group(ctx, arrived + 1, SHMEM_CMP_GT, step);
            for (int at = WIDTH; at <= ROWS * WIDTH; at += WIDTH)
                new[at + x] = (old[at - WIDTH + x] + old[at + WIDTH + x] + old[at + (x + 1) % WIDTH] +
                               old[at + (x + WIDTH - 1) % WIDTH]) / 4;
        }
    });
// clang-format on

static float tiles[2][ROWS + 2][WIDTH];
static uint64_t arrived[2];

static float initial(int row, int x) {
    return (float)(row * row % 37 + x * 7 % 11);
}

/* The whole ring, on the host. */
static long count_wrong(int first_row, int rows) {
    float(*old)[WIDTH] = calloc(2 * (size_t)rows, sizeof *old), (*new)[WIDTH] = old + rows;
    void *memory = old;
    require(!old, "allocate");
    for (int i = 0; old && i < rows * WIDTH; i++)
        old[i / WIDTH][i % WIDTH] = initial(i / WIDTH, i % WIDTH);
    for (int step = 0; old && step < STEPS; step++) {
        for (int y = 0; y < rows; y++)
            for (int x = 0; x < WIDTH; x++)
                new[y][x] = (old[(y + rows - 1) % rows][x] + old[(y + 1) % rows][x] +
                             old[y][(x + 1) % WIDTH] + old[y][(x + WIDTH - 1) % WIDTH]) /
                            4;
        float(*swapped)[WIDTH] = old;
        old = new;
        new = swapped;
    }
    long wrong = 0;
    for (int i = 0; old && i < ROWS * WIDTH; i++)
        wrong +=
            tiles[STEPS % 2][1 + i / WIDTH][i % WIDTH] != old[first_row + i / WIDTH][i % WIDTH];
    free(memory);
    return wrong;
}

int main(void) {
    static long wrong;
    shmem_init();
    int me = shmem_my_pe(), size = shmem_n_pes();
    for (int i = 0; i < ROWS * WIDTH; i++)
        tiles[0][1 + i / WIDTH][i % WIDTH] = initial(me * ROWS + i / WIDTH, i % WIDTH);
    run(build(source, DEFINE(ROWS) DEFINE(WIDTH) DEFINE(STEPS), "stencil"), WIDTH,
        (void *[]){tiles, arrived, NULL});
    wrong = count_wrong(me * ROWS, size * ROWS);
    shmem_long_sum_reduce(SHMEM_TEAM_WORLD, &wrong, &wrong, 1);
    if (me == 0)
        printf("%d steps on %d PEs, the last by %s: %ld cells are wrong\n", STEPS, size,
               shmemx_pe_transport(size - 1), wrong);
    shmem_finalize();
    return wrong != 0;
}
