/* The sockets that the daemon listens on. The keeper holds them too, so while one daemon follows
 * another, connections wait and a socket that is mounted into a container stays good. */
#include "base/error.h"
#include "base/fork.h"
#include "base/settings.h"
#include "base/socket.h"
#include "base/text.h"
#include "daemon/tenant.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* A quota for each device goes first, since it would replace those for single ones. */
static int apply_rule(state *state, door *door, const door_rule *rule) {
    text_copy(door->path, sizeof door->path, rule->path);
    door->max_priority = rule->max_priority;
    int status = 0;
    for (int named = 0; named < 2; named++) {
        for (const size_rule *each = rule->quotas;
             each < rule->quotas + rule->quota_count && status == 0; each++) {
            pool *pool = NULL;
            if (named != (*each->device != '\0'))
                continue;
            status = named ? ledger_find_pool(&state->ledger, each->device, &pool) : 0;
            account_set_quota(door->account, pool, each->size);
        }
    }
    return status;
}

int doors_set_up(state *state) {
    int status = 0;
    for (size_t i = 0; i <= state->options->door_count && status == 0; i++) {
        door *door = &state->doors[state->door_count++];
        *door = (struct door){.lock = -1, .listener = -1, .max_priority = INT32_MAX};
        status = account_create(i, &door->account);
        if (status == 0 && i)
            status = apply_rule(state, door, &state->options->doors[i - 1]);
    }
    return status;
}

static int listen_at(door *door) {
    mode_t previous = umask(0111); /* the folder says who may connect */
    int listener = unix_listen(door->path, SOCK_SEQPACKET);
    umask(previous);
    if (listener < 0)
        return listener;
    fd_close(&door->listener);
    door->listener = listener;
    return 0;
}

static bool is_missing(const door *door) {
    return access(door->path, F_OK) && errno == ENOENT;
}

/* The lock file is never removed, so its holder alone may replace the socket. */
static int open_door(door *door) {
    struct stat old;
    if (lstat(door->path, &old) == 0 && !S_ISSOCK(old.st_mode))
        return fail(EEXIST, "%s exists and is not a socket", door->path);
    char lock_path[PATH_MAX + 8];
    text_format(lock_path, sizeof lock_path, "%s.lock", door->path);
    door->lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
    if (door->lock < 0)
        return errno == ENOENT ? fail(ENOENT, "the folder of %s does not exist", door->path)
                               : fail_errno("cannot make %s", lock_path);
    if (flock(door->lock, LOCK_EX | LOCK_NB) == 0) {
        unlink(door->path);
        return listen_at(door);
    }
    if (errno != EWOULDBLOCK)
        return fail_errno("cannot lock %s", lock_path);
    return fail(EALREADY, "a daemon already serves %s; %s", door->path,
                is_missing(door) ? "if that was deleted, send SIGHUP to carpool-keeper"
                                 : "see 'carpool stop'");
}

int doors_open(state *state) {
    int status = *state->doors->path ? 0 : settings_socket_path(state->doors->path);
    for (door *each = state->doors; each < state->doors + state->door_count && status == 0;
         each++) {
        if (each->listener < 0)
            status = open_door(each);
        else if (is_missing(each)) /* failing that, the others are still served */
            listen_at(each);
    }
    return status;
}

void doors_remove(state *state) {
    for (door *each = state->doors; each < state->doors + state->door_count; each++) {
        if (each->listener < 0)
            continue;
        unlink(each->path);
        flock(each->lock, LOCK_UN); /* a successor may start while we and the keeper free */
    }
}

void doors_clear(state *state) {
    for (door *each = state->doors; each < state->doors + state->door_count; each++) {
        fd_close(&each->lock);
        fd_close(&each->listener);
        account_drop(each->account);
    }
}
