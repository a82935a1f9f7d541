/* Mixture of experts, in one kernel: each token goes to two experts, wherever they are, and their
 * answers come back to be combined.
 *
 *     carpool-oshcc experts.c -lOpenCL -o experts && carpool-oshrun -np 2 ./experts */
#include "device.h"

#define TOKENS 96 /* on each PE */
#define WIDTH 32  /* of a token */
#define EXPERTS 4 /* on each PE */
#define CHOICES 2

/* An expert's inbox has room for every token. A sender draws its place with an atomic. */
// clang-format off
static const char source[] = TEXT(
    kernel void layer(shmem_ctx_t ctx, global float *tokens, global int *routes, global int *counts,
                      global float *inboxes, global int *senders, global float *answers,
                      global ulong *answered) {
        int me = shmemx_ctx_my_pe(ctx), room = TOKENS * shmemx_ctx_n_pes(ctx);
        int item = get_local_id(0), items = get_local_size(0);
        for (int choice = item; choice < TOKENS * CHOICES; choice += items) {
            int pe = routes[choice] / EXPERTS, expert = routes[choice] % EXPERTS;
            int place = expert * room + shmem_ctx_int_atomic_fetch_inc(ctx, counts + expert, pe);
            shmem_ctx_float_put_nbi(ctx, inboxes + place * WIDTH, tokens + choice / CHOICES * WIDTH,
                                    WIDTH, pe);
            shmem_ctx_int_p(ctx, senders + place, me * TOKENS * CHOICES + choice, pe);
        }
        shmemx_ctx_barrier_all_work_group(ctx);

        for (int expert = 0; expert < EXPERTS; expert++) {
            for (int i = item; i < counts[expert]; i += items) {
                global float *token = inboxes + (expert * room + i) * WIDTH;
                int sender = senders[expert * room + i];
                for (int x = 0; x < WIDTH; x++)
                    token[x] = token[x] * (me * EXPERTS + expert + 1) + x;
                shmem_ctx_float_put_signal_nbi(ctx, answers + sender % (TOKENS * CHOICES) * WIDTH,
                                               token, WIDTH, answered, 1, SHMEM_SIGNAL_ADD,
                                               sender / (TOKENS * CHOICES));
            }
        }
        shmemx_ctx_quiet_work_group(ctx);
        shmemx_ctx_signal_wait_until_work_group(ctx, answered, SHMEM_CMP_EQ, TOKENS * CHOICES);

        for (int i = item; i < TOKENS * WIDTH; i += items) {
            global float *first = answers + i / WIDTH * CHOICES * WIDTH + i % WIDTH;
            tokens[i] = 0.75f * first[0] + 0.25f * first[WIDTH];
        }
    });
// clang-format on

static float tokens[TOKENS][WIDTH], answers[TOKENS][CHOICES][WIDTH];
static int routes[TOKENS][CHOICES], counts[EXPERTS];
static uint64_t answered;

static float initial(int token, int x) {
    return (float)((shmem_my_pe() * 31 + token * 7 + x) % 64);
}

int main(void) {
    static long wrong;
    shmem_init();
    int size = shmem_n_pes(), experts = EXPERTS * size;
    size_t places = (size_t)experts * TOKENS;
    float *inboxes = shmem_malloc(places * sizeof tokens[0]);
    int *senders = shmem_malloc(places * sizeof *senders);
    require(!inboxes || !senders, "allocate");
    for (int token = 0; token < TOKENS; token++) {
        routes[token][0] = (token * token + shmem_my_pe()) % experts; /* so the load is uneven */
        routes[token][1] = (routes[token][0] + 1 + token % (experts - 1)) % experts;
        for (int x = 0; x < WIDTH; x++)
            tokens[token][x] = initial(token, x);
    }
    run(build(source, DEFINE(TOKENS) DEFINE(WIDTH) DEFINE(EXPERTS) DEFINE(CHOICES), "layer"), 32,
        (void *[]){tokens, routes, counts, inboxes, senders, answers, &answered, NULL});
    for (int token = 0; token < TOKENS; token++) {
        float gain = 0.75F * (float)(routes[token][0] + 1) + 0.25F * (float)(routes[token][1] + 1);
        for (int x = 0; x < WIDTH; x++)
            wrong += tokens[token][x] != initial(token, x) * gain + (float)x;
    }
    shmem_long_sum_reduce(SHMEM_TEAM_WORLD, &wrong, &wrong, 1);
    if (shmem_my_pe() == 0)
        printf("%d tokens among %d experts, the last by %s: %ld values are wrong\n", TOKENS * size,
               experts, shmemx_pe_transport(size - 1), wrong);
    shmem_finalize();
    return wrong != 0;
}
