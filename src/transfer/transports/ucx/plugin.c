/* The plugin over UCP. It works with UCX from 1.13 on. */
#include "transfer/transports/ucx/plugin.h"
#include "base/util.h"

#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

#define NO_MEMORY "the process is out of memory"
#define CLOSING_ROUNDS 100000

struct ucx_context {
    ucp_context_h native;
    uint64_t memory_types;
};

struct ucx_memory {
    ucp_context_h context;
    ucp_mem_h native;
    ucs_memory_type_t type;
    void *packed;
};

struct ucx_key {
    LIST_ENTRY(ucx_key) link;
    ucp_rkey_h native;
};

struct ucx_batch {
    LIST_ENTRY(ucx_batch) link;
    ucx_worker *worker;
    size_t pending;
};

struct ucx_worker {
    ucp_worker_h native;
    ucp_address_t *address;
    ucp_ep_h endpoint;
    ucs_status_t failure;
    LIST_HEAD(, ucx_key) keys;
    LIST_HEAD(, ucx_batch) batches;
};

static const char *explain(ucs_status_t status) {
    return status == UCS_OK ? NULL : ucs_status_string(status);
}

/* Unless the user has chosen. A release ignores the settings that it does not have. */
static void prefer(ucp_config_t *config, const char *variable, const char *value) {
    if (!getenv(variable))
        ucp_config_modify(config, variable + strlen("UCX_"), value);
}

/* Through shared memory a peer could go on copying after our worker has closed. The caches of
 * registrations hook memory calls, and regions are registered once anyway. Emulated RDMA is
 * slower than tcp, so it fails instead. */
static const char *start(bool software, ucx_context **started) {
    ucp_config_t *config = NULL;
    ucs_status_t status = ucp_config_read(NULL, NULL, &config);
    if (status != UCS_OK)
        return explain(status);
    prefer(config, "UCX_TLS", software ? "^sm,cuda_ipc,rocm_ipc" : "^sm,cuda_ipc,rocm_ipc,tcp");
    prefer(config, "UCX_PROTO_EMULATION_ENABLE", software ? "y" : "n");
    prefer(config, "UCX_RCACHE_ENABLE", "n");
    prefer(config, "UCX_IB_REG_METHODS", "direct");
    prefer(config, "UCX_RNDV_THRESH", "inf");
    prefer(config, "UCX_MAX_RMA_RAILS", "2");
    ucp_params_t parameters = {.field_mask =
                                   UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                               .features = UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP,
                               .mt_workers_shared = 1};
    ucx_context *fresh = calloc(1, sizeof *fresh);
    status = fresh ? ucp_init(&parameters, config, &fresh->native) : UCS_ERR_NO_MEMORY;
    ucp_config_release(config);
    if (status != UCS_OK) {
        free(fresh);
        return explain(status);
    }
    ucp_context_attr_t facts = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    if (ucp_context_query(fresh->native, &facts) == UCS_OK)
        fresh->memory_types = facts.memory_types;
    *started = fresh;
    return NULL;
}

static ucs_memory_type_t type_of(const char *kind) {
    return strcmp(kind, "cuda") == 0  ? UCS_MEMORY_TYPE_CUDA
           : strcmp(kind, "hip") == 0 ? UCS_MEMORY_TYPE_ROCM
                                      : UCS_MEMORY_TYPE_HOST;
}

static bool reaches(const ucx_context *context, const char *kind) {
    return type_of(kind) != UCS_MEMORY_TYPE_HOST && (context->memory_types >> type_of(kind) & 1);
}

static void conceal(ucx_memory *memory) {
    if (memory->packed)
        ucp_rkey_buffer_release(memory->packed);
    if (memory->native)
        ucp_mem_unmap(memory->context, memory->native);
    free(memory);
}

static const char *expose(ucx_context *context, const char *kind, void *address, uint64_t size,
                          bool local_write, bool remote_write, ucx_memory **exposed,
                          ucx_bytes *key) {
    ucx_memory *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return NO_MEMORY;
    *fresh = (ucx_memory){.context = context->native, .type = type_of(kind)};
    ucp_mem_map_params_t parameters = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_PROT | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .address = address,
        .length = size,
        .prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ |
                (local_write ? UCP_MEM_MAP_PROT_LOCAL_WRITE : 0) |
                (remote_write ? UCP_MEM_MAP_PROT_REMOTE_WRITE : 0),
        .memory_type = fresh->type};
    ucs_status_t status = ucp_mem_map(context->native, &parameters, &fresh->native);
    if (status == UCS_OK)
        status = ucp_rkey_pack(context->native, fresh->native, &fresh->packed, &key->size);
    if (status != UCS_OK) {
        conceal(fresh);
        return explain(status);
    }
    key->bytes = fresh->packed;
    *exposed = fresh;
    return NULL;
}

static void forget(ucx_key *key) {
    LIST_REMOVE(key, link);
    ucp_rkey_destroy(key->native);
    free(key);
}

static void close_worker(ucx_worker *worker) {
    ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                 .flags = UCP_EP_CLOSE_FLAG_FORCE};
    void *closing = worker->endpoint ? ucp_ep_close_nbx(worker->endpoint, &force) : NULL;
    if (UCS_PTR_IS_PTR(closing)) {
        for (int i = 0; i < CLOSING_ROUNDS && ucp_request_check_status(closing) == UCS_INPROGRESS;
             i++)
            ucp_worker_progress(worker->native);
        ucp_request_free(closing);
    }
    ucx_key *key = NULL, *next_key = NULL;
    LIST_FOREACH_SAFE(key, &worker->keys, link, next_key)
        forget(key);
    if (worker->address)
        ucp_worker_release_address(worker->native, worker->address);
    if (worker->native)
        ucp_worker_destroy(worker->native);
    ucx_batch *batch = NULL, *next_batch = NULL;
    LIST_FOREACH_SAFE(batch, &worker->batches, link, next_batch)
        free(batch);
    free(worker);
}

static const char *open_worker(ucx_context *context, ucx_worker **opened, ucx_bytes *address,
                               int *fd) {
    ucx_worker *fresh = calloc(1, sizeof *fresh);
    if (!fresh)
        return NO_MEMORY;
    ucp_worker_params_t parameters = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                      .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucs_status_t status = ucp_worker_create(context->native, &parameters, &fresh->native);
    if (status == UCS_OK)
        status = ucp_worker_get_address(fresh->native, &fresh->address, &address->size);
    if (status == UCS_OK)
        status = ucp_worker_get_efd(fresh->native, fd);
    if (status != UCS_OK) {
        close_worker(fresh);
        return explain(status);
    }
    address->bytes = fresh->address;
    *opened = fresh;
    return NULL;
}

static bool progress(ucx_worker *worker, const char **failure) {
    bool busy = ucp_worker_progress(worker->native);
    *failure = explain(worker->failure);
    return busy;
}

static bool arm(ucx_worker *worker) {
    return ucp_worker_arm(worker->native) == UCS_OK;
}

static void note_failure(void *context, ucp_ep_h endpoint, ucs_status_t status) {
    ucx_worker *worker = context;
    (void)endpoint;
    worker->failure = worker->failure == UCS_OK ? status : worker->failure;
}

static const char *unpack(ucx_worker *worker, const void *address, const void *packed,
                          ucx_key **unpacked) {
    ucp_ep_params_t parameters = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                                UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                                UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                  .address = address,
                                  .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                  .err_handler = {note_failure, worker}};
    ucx_key *fresh = malloc(sizeof *fresh);
    ucs_status_t status = fresh ? worker->failure : UCS_ERR_NO_MEMORY;
    if (status == UCS_OK && !worker->endpoint)
        status = ucp_ep_create(worker->native, &parameters, &worker->endpoint);
    if (status == UCS_OK)
        status = ucp_ep_rkey_unpack(worker->endpoint, packed, &fresh->native);
    if (status != UCS_OK) {
        free(fresh);
        return explain(status);
    }
    LIST_INSERT_HEAD(&worker->keys, fresh, link);
    *unpacked = fresh;
    return NULL;
}

static void on_completion(void *request, ucs_status_t status, void *context) {
    ucx_batch *batch = context;
    batch->pending--;
    note_failure(batch->worker, NULL, status);
    ucp_request_free(request);
}

static void track(ucx_batch *batch, ucs_status_ptr_t result) {
    if (UCS_PTR_IS_PTR(result))
        batch->pending++;
    else
        note_failure(batch->worker, NULL, UCS_PTR_STATUS(result));
}

/* A put completes when it has left, so writes end with a flush. */
static ucx_batch *post(ucx_worker *worker, const ucx_transfer *transfer) {
    ucx_batch *batch = malloc(sizeof *batch);
    if (!batch)
        return NULL;
    *batch = (ucx_batch){.worker = worker};
    LIST_INSERT_HEAD(&worker->batches, batch, link);
    ucp_request_param_t plain = {.op_attr_mask =
                                     UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
                                 .cb.send = on_completion,
                                 .user_data = batch};
    ucp_request_param_t each = plain;
    each.op_attr_mask |=
        UCP_OP_ATTR_FIELD_MEMORY_TYPE | (transfer->memory ? UCP_OP_ATTR_FIELD_MEMH : 0);
    each.memory_type = transfer->memory ? transfer->memory->type : UCS_MEMORY_TYPE_HOST;
    each.memh = transfer->memory ? transfer->memory->native : NULL;
    ucp_rkey_h key = transfer->key->native;
    for (size_t i = 0; i < transfer->count && worker->failure == UCS_OK; i++) {
        const carpool_span *span = &transfer->spans[i];
        char *here = transfer->local + span->local_offset;
        uint64_t there = transfer->remote + span->remote_offset;
        track(batch, transfer->write
                         ? ucp_put_nbx(worker->endpoint, here, span->length, there, key, &each)
                         : ucp_get_nbx(worker->endpoint, here, span->length, there, key, &each));
    }
    if (transfer->write && worker->failure == UCS_OK)
        track(batch, ucp_ep_flush_nbx(worker->endpoint, &plain));
    return batch;
}

static bool finish(ucx_batch *batch) {
    if (batch->pending || batch->worker->failure != UCS_OK)
        return false;
    LIST_REMOVE(batch, link);
    free(batch);
    return true;
}

__attribute__((visibility("default"))) const ucx_plugin carpool_ucx_plugin = {
    CARPOOL_VERSION, start, reaches, expose, conceal, open_worker, close_worker,
    progress,        arm,   unpack,  forget, post,    finish};
