/* Declares every routine under CARPOOL_NAME(its name). It is included once for each prefix. */

/* clang-format off */
/* NOLINTBEGIN(bugprone-macro-parentheses): these make declarations */
void CARPOOL_NAME(shmem_init)(void);
int CARPOOL_NAME(shmem_init_thread)(int requested, int *provided);
void CARPOOL_NAME(shmem_finalize)(void);
CARPOOL_ANYWHERE __attribute__((__noreturn__)) void CARPOOL_NAME(shmem_global_exit)(int status);
void CARPOOL_NAME(shmem_query_initialized)(int *initialized);
void CARPOOL_NAME(shmem_query_thread)(int *provided);
CARPOOL_ANYWHERE int CARPOOL_NAME(shmem_my_pe)(void);
CARPOOL_ANYWHERE int CARPOOL_NAME(shmem_n_pes)(void);
int CARPOOL_NAME(shmem_pe_accessible)(int pe);
int CARPOOL_NAME(shmem_addr_accessible)(const void *addr, int pe);
CARPOOL_ANYWHERE void *CARPOOL_NAME(shmem_ptr)(const void *dest, int pe);
void CARPOOL_NAME(shmem_info_get_version)(int *major, int *minor);
void CARPOOL_NAME(shmem_info_get_name)(char *name);
void CARPOOL_NAME(shmem_pcontrol)(int level, ...);

void *CARPOOL_NAME(shmem_malloc)(size_t size);
void *CARPOOL_NAME(shmem_malloc_with_hints)(size_t size, long hints);
void *CARPOOL_NAME(shmem_calloc)(size_t count, size_t size);
void *CARPOOL_NAME(shmem_align)(size_t alignment, size_t size);
void *CARPOOL_NAME(shmem_realloc)(void *ptr, size_t size);
void CARPOOL_NAME(shmem_free)(void *ptr);

CARPOOL_ANYWHERE int CARPOOL_NAME(shmem_team_my_pe)(shmem_team_t team);
CARPOOL_ANYWHERE int CARPOOL_NAME(shmem_team_n_pes)(shmem_team_t team);
int CARPOOL_NAME(shmem_team_get_config)(shmem_team_t team, long config_mask,
                                        shmem_team_config_t *config);
int CARPOOL_NAME(shmem_team_translate_pe)(shmem_team_t src_team, int src_pe,
                                          shmem_team_t dest_team);
void *CARPOOL_NAME(shmem_team_ptr)(shmem_team_t team, const void *dest, int pe);
int CARPOOL_NAME(shmem_team_split_strided)(shmem_team_t parent_team, int start, int stride, int size,
                                           const shmem_team_config_t *config, long config_mask,
                                           shmem_team_t *new_team);
int CARPOOL_NAME(shmem_team_split_2d)(shmem_team_t parent_team, int xrange,
                                      const shmem_team_config_t *xaxis_config, long xaxis_mask,
                                      shmem_team_t *xaxis_team,
                                      const shmem_team_config_t *yaxis_config, long yaxis_mask,
                                      shmem_team_t *yaxis_team);
void CARPOOL_NAME(shmem_team_destroy)(shmem_team_t team);

CARPOOL_ANYWHERE int CARPOOL_NAME(shmem_ctx_create)(long options, shmem_ctx_t *ctx);
CARPOOL_ANYWHERE
int CARPOOL_NAME(shmem_team_create_ctx)(shmem_team_t team, long options, shmem_ctx_t *ctx);
CARPOOL_ANYWHERE void CARPOOL_NAME(shmem_ctx_destroy)(shmem_ctx_t ctx);
int CARPOOL_NAME(shmem_ctx_get_team)(shmem_ctx_t ctx, shmem_team_t *team);
void CARPOOL_NAME(shmem_ctx_session_start)(shmem_ctx_t ctx, long options,
                                           const shmem_ctx_session_config_t *config,
                                           long config_mask);
void CARPOOL_NAME(shmem_ctx_session_stop)(shmem_ctx_t ctx);

CARPOOL_ANYWHERE void CARPOOL_NAME(shmem_fence)(void);
CARPOOL_ANYWHERE void CARPOOL_NAME(shmem_quiet)(void);
CARPOOL_ANYWHERE void CARPOOL_NAME(shmem_ctx_fence)(shmem_ctx_t ctx);
CARPOOL_ANYWHERE void CARPOOL_NAME(shmem_ctx_quiet)(shmem_ctx_t ctx);
CARPOOL_ANYWHERE void CARPOOL_NAME(shmem_barrier_all)(void);
CARPOOL_ANYWHERE void CARPOOL_NAME(shmem_sync_all)(void);
CARPOOL_ANYWHERE int CARPOOL_NAME(shmem_team_sync)(shmem_team_t team);

CARPOOL_ANYWHERE uint64_t CARPOOL_NAME(shmem_signal_fetch)(const uint64_t *sig_addr);
CARPOOL_ANYWHERE
uint64_t CARPOOL_NAME(shmem_signal_wait_until)(uint64_t *sig_addr, int cmp, uint64_t cmp_value);

void CARPOOL_NAME(shmem_set_lock)(long *lock);
int CARPOOL_NAME(shmem_test_lock)(long *lock);
void CARPOOL_NAME(shmem_clear_lock)(long *lock);

#define CARPOOL_PLAIN(result, N, routine, parameters, arguments) \
    CARPOOL_ANYWHERE result CARPOOL_NAME(shmem##N##routine) parameters;
#define CARPOOL_BOTH(result, N, routine, parameters, arguments) \
    CARPOOL_ANYWHERE result CARPOOL_NAME(shmem##N##routine) parameters; \
    CARPOOL_ANYWHERE result CARPOOL_NAME(shmem_ctx##N##routine)( \
        shmem_ctx_t ctx, CARPOOL_UNWRAP parameters);

CARPOOL_BOTH(void, , _pe_quiet, (const int *target_pes, size_t npes), )
CARPOOL_BOTH(void, , _signal_add, (uint64_t *sig_addr, uint64_t signal, int pe), )
CARPOOL_BOTH(void, , _signal_set, (uint64_t *sig_addr, uint64_t signal, int pe), )

CARPOOL_RMA_TYPES(CARPOOL_RMA, CARPOOL_BOTH)
CARPOOL_AMO_TYPES(CARPOOL_AMO, CARPOOL_BOTH)
CARPOOL_EXTENDED_TYPES(CARPOOL_EXTENDED, CARPOOL_BOTH)
CARPOOL_BITWISE_TYPES(CARPOOL_BITWISE, CARPOOL_BOTH)
CARPOOL_WAIT_TYPES(CARPOOL_WAIT, CARPOOL_PLAIN)
CARPOOL_RMA_TYPES(CARPOOL_ORDERED, CARPOOL_PLAIN)
CARPOOL_SUM_TYPES(CARPOOL_SUMS, CARPOOL_PLAIN)
CARPOOL_MASK_TYPES(CARPOOL_MASKS, CARPOOL_PLAIN)

#define CARPOOL_SIZED(bits) \
    CARPOOL_DENSE(CARPOOL_BOTH, void, , _put##bits, _get##bits, _put##bits##_nbi, \
                  _get##bits##_nbi, _put##bits##_signal, _put##bits##_signal_nbi) \
    CARPOOL_STRIDED(CARPOOL_BOTH, void, , _iput##bits, _iget##bits, _ibput##bits, _ibget##bits)

CARPOOL_SIZED(8) CARPOOL_SIZED(16) CARPOOL_SIZED(32) CARPOOL_SIZED(64) CARPOOL_SIZED(128)
CARPOOL_DENSE(CARPOOL_BOTH, void, , _putmem, _getmem, _putmem_nbi, _getmem_nbi, _putmem_signal,
              _putmem_signal_nbi)
CARPOOL_EXCHANGES(CARPOOL_PLAIN, void, , _broadcastmem, _collectmem, _fcollectmem, _alltoallmem,
                  _alltoallsmem)

/* ---- Deprecated ---- */

void CARPOOL_NAME(start_pes)(int npes);
int CARPOOL_NAME(_my_pe)(void);
int CARPOOL_NAME(_num_pes)(void);
void *CARPOOL_NAME(shmalloc)(size_t size);
void *CARPOOL_NAME(shmemalign)(size_t alignment, size_t size);
void *CARPOOL_NAME(shrealloc)(void *ptr, size_t size);
void CARPOOL_NAME(shfree)(void *ptr);

long CARPOOL_NAME(shmem_swap)(long *dest, long value, int pe);
void CARPOOL_NAME(shmem_wait)(long *ivar, long cmp_value);
CARPOOL_ANYWHERE void CARPOOL_NAME(shmem_wait_until)(long *ivar, int cmp, long cmp_value);

CARPOOL_SIGNED(CARPOOL_OLD_AMO, CARPOOL_PLAIN)
CARPOOL_OLD_EXTENDED(CARPOOL_OLD_SWAP, CARPOOL_PLAIN)
CARPOOL_OLD_INTEGERS(CARPOOL_OLD_WAIT, CARPOOL_PLAIN)

/* These do nothing, since the caches are coherent. */
void CARPOOL_NAME(shmem_clear_cache_inv)(void);
void CARPOOL_NAME(shmem_set_cache_inv)(void);
void CARPOOL_NAME(shmem_udcflush)(void);
void CARPOOL_NAME(shmem_clear_cache_line_inv)(void *dest);
void CARPOOL_NAME(shmem_set_cache_line_inv)(void *dest);
void CARPOOL_NAME(shmem_udcflush_line)(void *dest);

#define CARPOOL_ACTIVE int PE_start, int logPE_stride, int PE_size
#define CARPOOL_ON_SET(name, ...) \
    void CARPOOL_NAME(name)(void *dest, const void *source, __VA_ARGS__, CARPOOL_ACTIVE, \
                            long *pSync);
#define CARPOOL_OLD_EXCHANGES(bits) \
    CARPOOL_ON_SET(shmem_broadcast##bits, size_t nelems, int PE_root) \
    CARPOOL_ON_SET(shmem_collect##bits, size_t nelems) \
    CARPOOL_ON_SET(shmem_fcollect##bits, size_t nelems) \
    CARPOOL_ON_SET(shmem_alltoall##bits, size_t nelems) \
    CARPOOL_ON_SET(shmem_alltoalls##bits, ptrdiff_t dst, ptrdiff_t sst, size_t nelems)
#define CARPOOL_TO_ALL(routine, T, N) \
    void CARPOOL_NAME(shmem##N##routine)(T *dest, const T *source, int nreduce, CARPOOL_ACTIVE, \
                                         T *pWrk, long *pSync);

void CARPOOL_NAME(shmem_barrier)(CARPOOL_ACTIVE, long *pSync);
void CARPOOL_NAME(shmem_sync)(CARPOOL_ACTIVE, long *pSync);
CARPOOL_OLD_EXCHANGES(32) CARPOOL_OLD_EXCHANGES(64)
CARPOOL_OLD_INTEGERS(CARPOOL_TO_ALL, _and_to_all)
CARPOOL_OLD_INTEGERS(CARPOOL_TO_ALL, _or_to_all)
CARPOOL_OLD_INTEGERS(CARPOOL_TO_ALL, _xor_to_all)
CARPOOL_OLD_ORDERED(CARPOOL_TO_ALL, _max_to_all)
CARPOOL_OLD_ORDERED(CARPOOL_TO_ALL, _min_to_all)
CARPOOL_OLD_SUMS(CARPOOL_TO_ALL, _sum_to_all)
CARPOOL_OLD_SUMS(CARPOOL_TO_ALL, _prod_to_all)
/* NOLINTEND(bugprone-macro-parentheses) */
    /* clang-format on */
