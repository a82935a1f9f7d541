/* Finding RDMA devices, the plugin, and the process's UCX contexts. */
#include "base/file.h"
#include "base/fork.h"
#include "base/text.h"
#include "transfer/transports/ucx/ucx.h"

#include <dlfcn.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A container may see the machine's ports without being given a device. */
bool ucx_finds_rdma(void) {
    glob_t found = {0};
    bool active = false;
    if (glob("/dev/infiniband/uverbs*", GLOB_NOSORT, NULL, &found) != 0)
        return false;
    globfree(&found);
    if (glob("/sys/class/infiniband/*/ports/*/state", GLOB_NOSORT, NULL, &found) != 0)
        return false;
    for (size_t i = 0; i < found.gl_pathc && !active; i++) {
        char state[32];
        active = file_read_text(found.gl_pathv[i], state, sizeof state) && strstr(state, "ACTIVE");
    }
    globfree(&found);
    return active;
}

/* NVIDIA's memory needs a peer-memory module, or the dma-buf of the open kernel modules. */
bool ucx_finds_direct_rdma(const char *kind) {
    char driver[256];
    return strcmp(kind, "cuda") != 0 || access("/sys/module/nvidia_peermem/version", F_OK) == 0 ||
           access("/sys/module/nv_peer_mem/version", F_OK) == 0 ||
           access("/sys/kernel/mm/memory_peers/nv_mem/version", F_OK) == 0 ||
           (file_read_text("/proc/driver/nvidia/version", driver, sizeof driver) &&
            strstr(driver, "Open Kernel Module"));
}

/* As it loads, UCX patches mmap and the like, takes signals and begins to print, unless its
 * variables say otherwise. They are set for just that time. setenv() could free the array under
 * another thread's getenv(), so the array is replaced, and the old one left alone. */
static void *load_quietly(const char *path) {
    static char *const settings[] = {"UCX_MEM_EVENTS=no",           "UCX_MEM_MMAP_HOOK_MODE=none",
                                     "UCX_MEM_CUDA_HOOK_MODE=none", "UCX_MEMTYPE_CACHE=no",
                                     "UCX_HANDLE_ERRORS=none",      "UCX_ERROR_SIGNALS=",
                                     "UCX_DEBUG_SIGNO=0",           "UCX_LOG_LEVEL=fatal"};
    char names[COUNT_OF(settings)][32];
    size_t count = 0, added = 0;
    while (environ && environ[count])
        count++;
    char **grown = calloc(count + COUNT_OF(settings) + 1, sizeof *grown);
    for (size_t i = 0; grown && i < count; i++)
        grown[i] = environ[i];
    for (size_t i = 0; grown && i < COUNT_OF(settings); i++) {
        text_copy(names[added], strcspn(settings[i], "=") + 1, settings[i]);
        if (!getenv(names[added]))
            grown[count + added++] = settings[i];
    }
    if (grown)
        __atomic_store_n(&environ, grown, __ATOMIC_RELEASE); /* so that its entries are seen */
    void *library = dlopen(path, RTLD_NOW | RTLD_NODELETE);
    while (added)
        unsetenv(names[--added]);
    return library; // NOLINT(clang-analyzer-unix.Malloc): the array is the environment now
}

static int load_plugin(const ucx_plugin **loaded) {
    char path[PATH_MAX];
    int status = path_beside_code(UCX_PLUGIN_FILE, path);
    if (status < 0)
        return -ENOTSUP;
    void *library = load_quietly(path);
    const ucx_plugin *plugin = library ? dlsym(library, UCX_PLUGIN_SYMBOL) : NULL;
    if (!plugin)
        return fail(ENOTSUP, "the plugin for UCX does not load: %s", dlerror());
    if (strcmp(plugin->version, CARPOOL_VERSION) != 0)
        return fail(ENOTSUP, "%s is from another release of Carpool", path);
    *loaded = plugin;
    return 0;
}

/* UCX's own thread and locks do not survive a fork. */
int ucx_load(bool software, const ucx_plugin **plugin, ucx_context **context) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static const ucx_plugin *loaded;
    static ucx_context *contexts[2];
    static unsigned generation; /* 1 more than that in which it was first used; under fork_lock() */
    fork_lock();
    generation = generation ? generation : fork_generation + 1;
    bool inherited = generation != fork_generation + 1;
    fork_unlock();
    if (inherited)
        return fail(ENOTSUP, "UCX cannot be used in a child forked after it started");
    pthread_mutex_lock(&lock);
    int status = loaded ? 0 : load_plugin(&loaded);
    const char *problem =
        loaded && !contexts[software] ? loaded->start(software, &contexts[software]) : NULL;
    *plugin = loaded;
    *context = contexts[software];
    pthread_mutex_unlock(&lock);
    return problem ? fail(ENOTSUP, "UCX does not start: %s", problem) : status;
}
