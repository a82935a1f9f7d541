/* A profiler in the program itself. It must see the program's barriers, and not the library's. */
#include <pshmem.h>
#include <stdio.h>

static int barriers;

void shmem_barrier_all(void) {
    barriers++;
    pshmem_barrier_all();
}

int main(void) {
    shmem_init();
    shmem_pcontrol(1);
    shmem_free(shmem_malloc(8));
    shmem_barrier_all();
    printf("%d\n", barriers);
    shmem_finalize();
    return 0;
}
