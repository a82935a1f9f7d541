/* OpenSHMEM 1.6. The specification, at openshmem.org, is the reference.
 *
 * Names that begin with CARPOOL_ or carpool_, and the files in carpool_shmem/, are how these
 * headers are made. They are not for programs, and may change. */
#ifndef CARPOOL_SHMEM_H
#define CARPOOL_SHMEM_H

#include "carpool_shmem/constants.h"
#include "carpool_shmem/lists.h"
#include "carpool_shmem/shmem4py.h"

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct carpool_shmem_context *shmem_ctx_t;
typedef struct carpool_shmem_team *shmem_team_t;

#define SHMEM_CTX_INVALID ((shmem_ctx_t)0)
#define SHMEM_CTX_DEFAULT ((shmem_ctx_t)1)
#define SHMEM_TEAM_INVALID ((shmem_team_t)0)
#define SHMEM_TEAM_WORLD ((shmem_team_t)1)
#define SHMEM_TEAM_SHARED ((shmem_team_t)2)

typedef struct {
    int num_contexts;
} shmem_team_config_t;

typedef struct {
    size_t total_ops;
} shmem_ctx_session_config_t;

/* On what kernels may call too, once shmemx_gpu.h is included. */
#if defined(__CUDACC__) || defined(__HIP__)
#define CARPOOL_ANYWHERE __attribute__((host, device))
#else
#define CARPOOL_ANYWHERE
#endif

#define CARPOOL_NAME(name) name
#include "carpool_shmem/routines.h"
#undef CARPOOL_NAME

#ifdef __cplusplus
}
#include "carpool_shmem/overloads.h"
#elif defined(__STDC_VERSION__) && __STDC_VERSION__ >= 201112L
#include "carpool_shmem/generics.h"
#endif

/* The deprecated generic names. */
#if defined(__cplusplus) || (defined(__STDC_VERSION__) && __STDC_VERSION__ >= 201112L)
#define shmem_cswap(...) shmem_atomic_compare_swap(__VA_ARGS__)
#define shmem_fadd(...) shmem_atomic_fetch_add(__VA_ARGS__)
#define shmem_add(...) shmem_atomic_add(__VA_ARGS__)
#define shmem_finc(...) shmem_atomic_fetch_inc(__VA_ARGS__)
#define shmem_inc(...) shmem_atomic_inc(__VA_ARGS__)
#define shmem_swap(...) shmem_atomic_swap(__VA_ARGS__)
#define shmem_set(...) shmem_atomic_set(__VA_ARGS__)
#define shmem_fetch(...) shmem_atomic_fetch(__VA_ARGS__)
#endif

#endif
