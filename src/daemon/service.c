/* Requests about the daemon itself: to stop, to restart, and how it is. */
#include "base/error.h"
#include "base/file.h"
#include "base/printout.h"
#include "base/text.h"
#include "daemon/audit.h"
#include "daemon/keeping.h"
#include "daemon/request.h"

#include <stdlib.h>
#include <unistd.h>

static int end(exchange *exchange, ending how) {
    state *state = exchange->tenant->state;
    fd_list_add(&exchange->reply_fds, state->exit_pipe[0]);
    state->exit_pipe[0] = -1;
    state->ending = how;
    return 0;
}

static int check_administers(const exchange *exchange, const char *verb) {
    if (may_administer(&exchange->tenant->who))
        return 0;
    return fail(EACCES, "only the daemon's user or root may %s it%s", verb,
                exchange->tenant->who.door ? ", and only by its first socket" : "");
}

int serve_stop(exchange *exchange) {
    size_t count = exchange->tenant->state->names.published;
    int status = check_administers(exchange, "stop");
    if (status == 0 && count && !(exchange->request.flags & FLAG_ALL))
        return fail(EBUSY, "the daemon holds %zu segment%s; see 'carpool ls --all', or use --force",
                    count, count == 1 ? "" : "s");
    return status < 0 ? status : end(exchange, END_STOP);
}

static void count_unkept(void *element, void *count) {
    const extent *extent = element;
    *(size_t *)count += extent->named && extent->handle.fd < 0 && !extent->saved;
}

int check_may_hand_over(const state *state, bool force) {
    int status = keeping_verify(state);
    if (status < 0 && !(force && status == -EIO))
        return status;
    size_t count = 0;
    tree_walk(state->ledger.extents, count_unkept, &count);
    if (count && !force)
        return fail(EBUSY,
                    "%zu segment%s would be lost, for a card's driver cannot keep memory; see "
                    "'carpool ls --all', or use 'carpool restart --force'",
                    count, count == 1 ? "" : "s");
    return 0;
}

int serve_restart(exchange *exchange) {
    int status = check_administers(exchange, "restart");
    if (status == 0)
        status = check_may_hand_over(exchange->tenant->state, exchange->request.flags & FLAG_ALL);
    return status < 0 ? status : end(exchange, END_HAND_OVER);
}

typedef struct inquiry {
    const tenant *asker;
    FILE *problems;
} inquiry;

static void list_losses(const name_entry *entry, void *context) {
    const inquiry *inquiry = context;
    for (size_t i = 0; i < entry->segment_count; i++)
        if (entry->segments[i].lost && may_remove(&inquiry->asker->who, &entry->segments[i]))
            problem(
                inquiry->problems,
                "the segment \"%s\" of namespace %s on %s was lost when a daemon died, for that "
                "driver cannot keep memory; load it again, or remove it",
                entry->name, entry->name_space, inquiry->asker->state->ledger.pools[i].facts.name);
}

/* The audit walks everything, so only an administrator can have it made. */
static void examine(exchange *exchange, FILE *problems) {
    state *state = exchange->tenant->state;
    if (explain_recovery(state) < 0) {
        problem(problems, "%s", carpool_error());
        exchange->reply.flags = FLAG_WAIT;
    }
    if (state->fell_back)
        problem(problems, "the installed daemon would not start, so the keeper's version serves; "
                          "repair the installation, and run 'carpool restart'");
    names_walk(&state->names, list_losses, &(inquiry){exchange->tenant, problems});
    if (!may_administer(&exchange->tenant->who))
        return;
    audit_books(state, problems);
    audit_fds(state, problems);
    if (keeping_verify(state) < 0)
        problem(problems, "%s", carpool_error());
}

int serve_examine(exchange *exchange) {
    printout problems;
    if (printout_open(&problems))
        examine(exchange, problems.out);
    char *text = printout_finish(&problems, true);
    int fd = text ? blob_create(text, problems.size) : fail_no_memory();
    free(text);
    fd_list_add(&exchange->reply_fds, fd);
    exchange->reply.extent = (uint64_t)getpid();
    exchange->reply.token = (uint64_t)keeping_pid();
    exchange->reply.group = exchange->tenant->state->restarts;
    text_copy(exchange->reply.text, sizeof exchange->reply.text, CARPOOL_VERSION);
    return fd < 0 ? fail_while(fd, "in the daemon") : 0;
}
