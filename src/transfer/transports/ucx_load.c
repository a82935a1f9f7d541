/* Finding RDMA devices, the plugin, and the process's UCX contexts. */
#include "base/file.h"
#include "base/fork.h"
#include "base/text.h"
#include "transfer/transports/ucx_session.h"

#include <dlfcn.h>
#include <glob.h>
#include <string.h>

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

static int load_plugin(const ucx_plugin **loaded) {
    char path[PATH_MAX];
    int status = path_beside_code(UCX_PLUGIN_FILE, path);
    if (status < 0)
        return -ENOTSUP;
    bool had_ucx = dlopen("libucs.so.0", RTLD_LAZY | RTLD_NOLOAD);
    void *library = dlopen(path, RTLD_NOW | RTLD_NODELETE);
    const ucx_plugin *plugin = library ? dlsym(library, UCX_PLUGIN_SYMBOL) : NULL;
    if (!plugin)
        return fail(ENOTSUP, "the plugin for UCX does not load: %s", dlerror());
    if (strcmp(plugin->version, CARPOOL_VERSION) != 0)
        return fail(ENOTSUP, "%s is from another release of Carpool", path);
    if (!had_ucx)
        plugin->tame();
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
