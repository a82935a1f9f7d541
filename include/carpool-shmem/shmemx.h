/* Carpool's extensions to OpenSHMEM. */
#ifndef CARPOOL_SHMEMX_H
#define CARPOOL_SHMEMX_H

#include "shmem.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Plain bytes that let processes find each other. Whoever has them can join, and reach the job's
 * symmetric memory. */
typedef struct {
    unsigned char bytes[256];
} shmemx_uniqueid_t;

/* For a program with a communicator of its own. One process gets an id and sends it to the others.
 * Then all call shmemx_init_uniqueid() in place of shmem_init(), that one too. An id serves once.
 * Both give 0, or print the reason and give something else. */
int shmemx_get_uniqueid(shmemx_uniqueid_t *id);
int shmemx_init_uniqueid(const shmemx_uniqueid_t *id, int my_pe, int n_pes);

/* How a PE is reached: "mapped", "copy", "ucx" or "tcp". It connects to that PE, if need be. */
const char *shmemx_pe_transport(int pe);

/* Collective, after shmemx_gpu_init(). Memory on the device, aligned to 256 bytes; or NULL on all.
 */
void *shmemx_gpu_malloc(size_t size);
void shmemx_gpu_free(void *ptr);

/* What this PE's kernels have done. Times are added up over their threads. */
typedef struct {
    uint64_t puts, gets, atomics, signals, waits, fences, quiets, collectives;
    uint64_t requests; /* of the proxy */
    double slot_seconds, packing_seconds, fencing_seconds, host_seconds;
    uint64_t reserved[11]; /* for later versions, so that the size stays */
} shmemx_stats_t;

/* They may be called while kernels run. Counting is off at first, unless CARPOOL_SHMEM_STATS is
 * set.
 */
void shmemx_stats_enable(int on);
void shmemx_stats_read(shmemx_stats_t *stats);
void shmemx_stats_reset(void);

#ifdef __cplusplus
}
#endif

#endif
