#include "daemon/server/setup.h"

#include "base/error.h"
#include "base/file.h"
#include "base/fork.h"
#include "base/text.h"
#include "daemon/accounts/children.h"
#include "daemon/accounts/holdings.h"
#include "daemon/recovery/keeping.h"

#include <fcntl.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static bool names_accelerator(const size_rule *rules, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (*rules[i].device && strcmp(rules[i].device, host_device.name) != 0)
            return true;
    return false;
}

static int size_pool(ledger *ledger, const size_rule *rule, bool reserve) {
    pool *pool = NULL;
    int status = ledger_find_pool(ledger, rule->device, &pool);
    if (status != 0)
        return status;
    pool->capacity = account_quota(&(account){.each = rule->size}, pool);
    pool->reserves = reserve;
    pool->is_sized = true;
    if (pool->capacity > pool->facts.total)
        return fail(EINVAL, "a pool of %s is larger than %s, which has %s",
                    size_format(pool->capacity).text, pool->facts.name,
                    size_format(pool->facts.total).text);
    return 0;
}

/* Host memory is reserved only where its pool was given a size: the default is most of the
 * machine. */
static int apply_options(ledger *ledger, const daemon_options *options) {
    int status = 0;
    bool for_listener = false;
    for (size_t i = 0; i < options->listener_count; i++)
        for_listener |=
            names_accelerator(options->listeners[i].quotas, options->listeners[i].quota_count);
    if (options->reserve || for_listener ||
        names_accelerator(options->pools, options->pool_count) ||
        names_accelerator(options->quotas, options->quota_count))
        status = survey_start(&ledger->survey);
    while (ledger->survey.pid && !ledger->survey.done)
        ledger_read_survey(ledger);
    for (size_t i = 0; i < options->pool_count && status == 0; i++)
        status = size_pool(ledger, &options->pools[i], options->reserve);
    pool *named = NULL;
    for (size_t i = 0; i < options->quota_count && status == 0; i++)
        if (*options->quotas[i].device)
            status = ledger_find_pool(ledger, options->quotas[i].device, &named);
    return status;
}

/* A pool of the default size, on a card that is full, is reserved once that has room. */
static int reserve_pool(pool *pool) {
    int status = 0;
    if (pool->capacity > pool->facts.available)
        status = fail(ENOMEM, "only %s is free", size_format(pool->facts.available).text);
    while (status == 0 && ballast_is_short(pool))
        status = ballast_add_piece(pool);
    if (status == -ENOMEM && !pool->is_sized)
        return 0;
    return status < 0 ? fail_while(status, "cannot reserve %s on %s",
                                   size_format(pool->capacity).text, pool->facts.name)
                      : 0;
}

static int reserve_pools(state *state) {
    int status = 0;
    bool any = false;
    for (size_t i = 0; i < state->accounts.ledger.pool_count && status == 0; i++) {
        pool *pool = &state->accounts.ledger.pools[i];
        any |= pool->reserves;
        status = pool->reserves ? reserve_pool(pool) : 0;
    }
    if (state->accounts.options->reserve && !any)
        return fail(EINVAL, "there is no card to reserve; for host memory, add --pool host=SIZE");
    return status;
}

void state_begin(state *state, const daemon_options *options) {
    state->accounts.options = options;
    state->accounts.ledger.reserves_cards = options->reserve;
    state->accounts.names.ledger = &state->accounts.ledger;
    state->exit_pipe[0] = state->exit_pipe[1] = state->scheduler.events = state->scheduler.timer =
        -1;
    state->accounts.knocker = state->accounts.holdings.fd = -1;
    state->restart = (struct restart){.pipe = {-1, -1}, .successor = -1};
    TAILQ_INIT(&state->accounts.tenants);
    TAILQ_INIT(&state->accounts.ledger.changes.list);
    state->admission = (admission){.accounts = &state->accounts, .scheduler = &state->scheduler};
    TAILQ_INIT(&state->admission.waiters);
}

/* A later daemon takes its ballast as it can, once the tenants are back. */
int state_set_up(state *state, store *kept) {
    const daemon_options *options = state->accounts.options;
    struct rlimit files = {0};
    if (getrlimit(RLIMIT_NOFILE, &files) || pipe2(state->exit_pipe, O_CLOEXEC))
        return fail_errno("cannot make a pipe");
    state->accounts.file_limit = (unsigned)MIN(files.rlim_cur, INT32_MAX);
    int status = scheduler_set_up(&state->scheduler);
    if (status == 0)
        status = holdings_set_up(&state->accounts.holdings);
    if (status == 0)
        status = random_fill(&state->incarnation, sizeof state->incarnation);
    state->accounts.ledger.last_id = state->incarnation;
    if (status == 0)
        status = restore_devices(&state->accounts, kept);
    if (status == 0)
        status = apply_options(&state->accounts.ledger, options);
    if (status == 0)
        status = listeners_set_up(&state->accounts);
    if (status == 0)
        status = restore_rest(&state->accounts, kept);
    if (status == 0)
        status = listeners_open(&state->accounts);
    state_settle(state);
    return status != 0 || state->accounts.restarts ? status : reserve_pools(state);
}

void state_clear(state *state) {
    while (!TAILQ_EMPTY(&state->accounts.tenants))
        state_remove_tenant(state, TAILQ_FIRST(&state->accounts.tenants));
    recovery_end(&state->accounts);
    children_review(&state->accounts.ledger, true);
    holdings_clear(&state->accounts.holdings);
    names_clear(&state->accounts.names);
    state_settle(state);
    users_clear(&state->accounts);
    listeners_clear(&state->accounts);
    for (size_t i = 0; i < state->accounts.ledger.pool_count; i++)
        ballast_clear(&state->accounts.ledger.pools[i]);
    survey_clear(&state->accounts.ledger.survey);
    fd_close(&state->restart.pipe[0]);
    fd_close(&state->restart.pipe[1]);
    fd_close(&state->scheduler.events);
    fd_close(&state->scheduler.timer);
    fd_close(&state->exit_pipe[0]); /* the other end closes with the process */
}
