// The library from C++: the overloads, a symmetric global with a constructor, and old habits.
extern "C" {
#include <mpp/shmem.h>
}

#include <complex>
#include <vector>

static std::complex<double> number(1, 2);
static unsigned flag;
static long old_flag;
static uint64_t signal;

int main() {
    shmem_init();
    int size = shmem_n_pes(), right = (shmem_my_pe() + 1) % size;
    std::vector<float> own(3, 1.5F), back(3);
    auto *there = static_cast<float *>(shmem_calloc(3, sizeof(float)));
    shmem_put(there, own.data(), own.size(), right);
    shmem_fence();
    shmem_atomic_or(SHMEM_CTX_DEFAULT, &flag, 4, right);
    shmem_p(&old_flag, 1, right);
    shmem_signal_add(SHMEM_CTX_DEFAULT, &signal, 2, right);
    shmem_wait_until(&flag, SHMEM_CMP_EQ, 4);
    shmem_wait_until(&old_flag, SHMEM_CMP_EQ, 1);
    shmem_signal_wait_until(&signal, SHMEM_CMP_EQ, 2);
    shmem_sum_reduce(SHMEM_TEAM_WORLD, there, there, 3);
    shmem_sum_reduce(SHMEM_TEAM_WORLD, &number, &number, 1);
    shmem_fadd(&flag, 0, right);
    shmem_sync(SHMEM_TEAM_WORLD);
    shmem_get(back.data(), there, back.size(), right);
    shmem_finalize();
    return back[2] != 1.5F * size || number != std::complex<double>(size, 2 * size);
}
