/* OpenSHMEM's profiling interface: every routine again, with a p in front. The library never calls
 * the plain names, so a profiler that defines them sees only the program's own calls. */
#ifndef CARPOOL_PSHMEM_H
#define CARPOOL_PSHMEM_H

#include "shmem.h"

#ifdef __cplusplus
extern "C" {
#endif

#define CARPOOL_NAME(name) p##name
#include "carpool_shmem/routines.h"
#undef CARPOOL_NAME

#ifdef __cplusplus
}
#endif

#endif
