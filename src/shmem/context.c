/* Contexts: making them, ordering and completion. Operations on neighbours are complete when they
 * return, so a context matters only for the network. */
#include "shmem/team.h"

#include <stdlib.h>

context internal_context;
static context default_context;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, carpool_shmem_context) contexts;

static void set_up(context *fresh, const char *call, shmem_team_t handle) {
    const layout *layout = &team_of(call, handle)->layout;
    *fresh =
        (context){.size = (unsigned)layout->all.size, .members = layout->all.pes, .team = handle};
    pthread_mutex_lock(&lock);
    LIST_INSERT_HEAD(&contexts, fresh, link);
    pthread_mutex_unlock(&lock);
}

void contexts_open(void) {
    set_up(&default_context, "shmem_init", SHMEM_TEAM_WORLD);
    set_up(&internal_context, "shmem_init", SHMEM_TEAM_WORLD);
}

static outbox *existing_outbox(context *context) {
    return atomic_load_explicit(&context->outbox, memory_order_acquire);
}

/* Under the lock. */
static void destroy(context *old) {
    LIST_REMOVE(old, link);
    outbox_destroy(existing_outbox(old));
    if (old != &default_context && old != &internal_context)
        free(old);
}

void contexts_close(shmem_team_t team) {
    context *each = NULL, *next = NULL;
    pthread_mutex_lock(&lock);
    LIST_FOREACH_SAFE(each, &contexts, link, next)
        if (!team || each->team == team)
            destroy(each);
    pthread_mutex_unlock(&lock);
}

void contexts_quiet(const char *call) {
    context *each = NULL;
    pthread_mutex_lock(&lock);
    LIST_FOREACH(each, &contexts, link)
        context_quiet(call, each);
    pthread_mutex_unlock(&lock);
}

static context *context_of(const char *call, shmem_ctx_t ctx) {
    require_world(call);
    if (!ctx)
        die(call, "the context is SHMEM_CTX_INVALID");
    return ctx == SHMEM_CTX_DEFAULT ? &default_context : ctx;
}

int context_pe(const char *call, shmem_ctx_t ctx, int pe) {
    const context *context = context_of(call, ctx);
    if ((unsigned)pe >= context->size)
        die(call, "there is no PE %d; the %s has %u", pe,
            context->team == SHMEM_TEAM_WORLD ? "job" : "context's team", context->size);
    return context->members[pe];
}

outbox *context_outbox(const char *call, shmem_ctx_t ctx) {
    context *context = context_of(call, ctx);
    outbox *box = existing_outbox(context);
    if (box)
        return box;
    outbox *fresh = outbox_create(call, context == &internal_context);
    if (atomic_compare_exchange_strong_explicit(&context->outbox, &box, fresh, memory_order_acq_rel,
                                                memory_order_acquire))
        return fresh;
    outbox_destroy(fresh);
    return box;
}

static outbox *busy_outbox(const char *call, shmem_ctx_t ctx) {
    return world.networked && ctx ? existing_outbox(context_of(call, ctx)) : NULL;
}

/* Orders stores before stores, and pairs with the acquire of a wait or an atomic. */
void context_fence(const char *call, shmem_ctx_t ctx) {
    __atomic_thread_fence(__ATOMIC_RELEASE);
    outbox *box = busy_outbox(call, ctx);
    if (box)
        outbox_fence(box);
}

/* Orders stores before loads as well. */
void context_quiet(const char *call, shmem_ctx_t ctx) {
    outbox *box = busy_outbox(call, ctx);
    if (box)
        outbox_quiet(box, -1);
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

static void quiet_for(const char *call, shmem_ctx_t ctx, const int *pes, size_t count) {
    outbox *box = busy_outbox(call, ctx);
    for (size_t i = 0; ctx && i < count; i++) {
        int pe = context_pe(call, ctx, pes[i]);
        if (box)
            outbox_quiet(box, pe);
    }
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

PLAIN(void, _fence, (void), context_fence(call, SHMEM_CTX_DEFAULT))
PLAIN(void, _ctx_fence, (shmem_ctx_t ctx), context_fence(call, ctx))
WITH_CONTEXT(void, _pe_quiet, (const int *target_pes, size_t npes),
             quiet_for(call, ctx, target_pes, npes))

static int create(const char *call, shmem_team_t team, shmem_ctx_t *ctx) {
    require_world(call);
    *ctx = team ? malloc(sizeof **ctx) : NULL;
    if (*ctx)
        set_up(*ctx, call, team);
    return !*ctx;
}

PLAIN(int, _ctx_create, (long options, shmem_ctx_t *ctx), (void)options;
      return create(call, SHMEM_TEAM_WORLD, ctx))
PLAIN(int, _team_create_ctx, (shmem_team_t team, long options, shmem_ctx_t *ctx), (void)options;
      return create(call, team, ctx))

ROUTINE(void, shmem_ctx_destroy, (shmem_ctx_t ctx)) {
    if (ctx == SHMEM_CTX_DEFAULT)
        die("shmem_ctx_destroy", "the default context cannot be destroyed");
    if (!ctx)
        return;
    context_quiet("shmem_ctx_destroy", context_of("shmem_ctx_destroy", ctx));
    pthread_mutex_lock(&lock);
    destroy(ctx);
    pthread_mutex_unlock(&lock);
}

ROUTINE(int, shmem_ctx_get_team, (shmem_ctx_t ctx, shmem_team_t *team)) {
    *team = ctx ? context_of("shmem_ctx_get_team", ctx)->team : SHMEM_TEAM_INVALID;
    return !ctx;
}

ROUTINE(void, shmem_ctx_session_start,
        (shmem_ctx_t ctx, long options, const shmem_ctx_session_config_t *config,
         long config_mask)) {
    (void)config, (void)config_mask;
    if (ctx && world.networked && (options & SHMEM_CTX_SESSION_BATCH))
        outbox_set_batching(context_outbox("shmem_ctx_session_start", ctx), true);
}

ROUTINE(void, shmem_ctx_session_stop, (shmem_ctx_t ctx)) {
    outbox *box = busy_outbox("shmem_ctx_session_stop", ctx);
    if (box)
        outbox_set_batching(box, false);
}
