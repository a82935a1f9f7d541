/* Every environment variable that Carpool reads, and the places derived from them. */
#pragma once

#include "base/wait.h"

#include <limits.h>
#include <stdbool.h>

#define SETTINGS(X)                                                                                \
    X(SOCKET, "the daemon's socket; when set, no daemon is started for you")                       \
    X(NAMESPACE, "scopes segment names (default: your user id)")                                   \
    X(JOB, "processes with the same value are one job, with one priority and quota")               \
    X(RUN, "how 'carpool run' hands its options down; not to be set by hand")                      \
    X(SLICE, "microseconds between the points where a long kernel can stop")                       \
    X(LOG, "LEVEL[:PART,...] to log on the standard error, such as info or debug:transfer")        \
    X(SPILL_DIR, "where sleeping host memory is saved (default: /var/tmp)")                        \
    X(SECRET_FILE, "the secret that engines share (default: ~/.config/carpool/secret)")            \
    X(ENCRYPT, "1 encrypts all that engines and OpenSHMEM jobs send over a network")               \
    X(TRANSPORT, "forces mapped, copy, ucx or tcp")                                                \
    X(INTERFACE, "the network interface that an OpenSHMEM job uses between machines")              \
    X(SHMEM_PROXY, "\"always\" sends all that kernels do in OpenSHMEM through the host")           \
    X(SHMEM_STATS, "if set, each PE prints what its kernels have done when it finalizes")          \
    X(LAUNCH, "how carpool-oshrun tells a PE of its job; not to be set by hand")                   \
    X(PYTHON, "the interpreter for 'serve', 'bench switch' and repo ids (default: the package's)")

#define SETTING_ENUMERATOR(name, help) SETTING_##name,
typedef enum setting {
    SETTINGS(SETTING_ENUMERATOR)
} setting;

/* NULL if unset or empty. A path has its ~ expanded; a word is in lower case, without spaces. */
const char *setting_get(setting which);

/* CARPOOL_SOCKET, or the path in this user's private folder, which is made if need be. */
int settings_socket_path(char path[PATH_MAX]);

const char *settings_spill_folder(void);

/* Changes *slice only if CARPOOL_SLICE is set and valid. */
int settings_slice(instant *slice);

/* Sets *encrypts if CARPOOL_ENCRYPT says so, and never clears it. */
int settings_encrypt(bool *encrypts);

/* A name under ~/.cache/carpool, or XDG_CACHE_HOME. It makes nothing, and sets no message. */
bool settings_cache_path(const char *name, char path[PATH_MAX]);

/* Where the secret is kept by default. Makes the folders. */
int settings_default_secret_path(char path[PATH_MAX]);
