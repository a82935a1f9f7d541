/* OpenSHMEM beside MPI: once through the launcher, and once from an id, in the reverse order. */
#include <mpi.h>
#include <shmemx.h>

static int from;

static int pass_round(int rank) {
    shmem_int_p(&from, rank, (shmem_my_pe() + 1) % shmem_n_pes());
    shmem_finalize();
    return from;
}

int main(int argc, char **argv) {
    int rank = 0, size = 0;
    shmemx_uniqueid_t id;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    shmem_init();
    int wrong = pass_round(rank) != (rank + size - 1) % size;
    wrong |= rank == 0 && shmemx_get_uniqueid(&id);
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    wrong |= shmemx_init_uniqueid(&id, size - 1 - rank, size);
    wrong |= pass_round(rank) != (rank + 1) % size;
    MPI_Finalize();
    return wrong;
}
