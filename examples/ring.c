/* OpenSHMEM: each PE writes into the next, and then all add up what they were sent.
 *
 *     carpool-oshcc ring.c -o ring && carpool-oshrun -np 4 ./ring */
#include <shmem.h>
#include <stdio.h>

static long sent, total;

int main(void) {
    shmem_init();
    int me = shmem_my_pe(), size = shmem_n_pes();
    shmem_p(&sent, me + 1L, (me + 1) % size);
    shmem_wait_until(&sent, SHMEM_CMP_NE, 0);
    shmem_sum_reduce(SHMEM_TEAM_WORLD, &total, &sent, 1);
    if (me == 0)
        printf("%d PEs were sent %ld in all\n", size, total);
    shmem_finalize();
    return 0;
}
