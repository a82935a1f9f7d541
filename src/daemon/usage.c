/* So that no user, and no container among those that share a uid, can use up the daemon. Its
 * administrators have no limits. */
#include "base/error.h"
#include "daemon/tenant.h"

#define MAX_CONNECTIONS 4096
#define MAX_NAMES 65536
#define MAX_HOLDS 262144
#define FILES_OF_A_NAME 1 /* its table; its extent counts by itself */

static unsigned files_of(const usage *usage) {
    return usage->files + usage->connections * FILES_OF_A_CONNECTION +
           usage->names * FILES_OF_A_NAME;
}

static int usage_check(const state *state, const credentials *who, const usage *now, usage more) {
    const struct {
        unsigned now, more, limit;
        const char *what;
    } limits[] = {
        {now->connections, more.connections, MAX_CONNECTIONS, "connections"},
        {now->names, more.names, MAX_NAMES, "segments"},
        {now->holds, more.holds, MAX_HOLDS, "buffers, attachments and turns"},
        {files_of(now), files_of(&more), state->file_limit, "of the daemon's open files"},
    };
    for (size_t i = 0; i < COUNT_OF(limits); i++)
        if (limits[i].more && limits[i].now + limits[i].more > limits[i].limit &&
            !may_administer(who))
            return fail(EMFILE, "uid %u may have at most %u %s, and has %u", who->uid,
                        limits[i].limit, limits[i].what, limits[i].now);
    return 0;
}

int tenant_check_usage(const tenant *tenant, usage more) {
    usage now = *tenant->usage;
    if (!tenant->id) /* it is declaring what it had, and others may have taken that room */
        now.holds = tenant->hold_count;
    return usage_check(tenant->state, &tenant->who, &now, more);
}

/* An absent tenant's place is kept for its own process. */
int usage_check_connection(const state *state, const credentials *who, const usage *counted) {
    usage now = *counted;
    for (const tenant *each = TAILQ_FIRST(&state->tenants); each && each->absent;
         each = TAILQ_NEXT(each, link))
        now.connections -= each->usage == counted && each->who.pid == who->pid;
    return usage_check(state, who, &now, (usage){.connections = 1});
}
