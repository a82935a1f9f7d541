/* Neighbours' memory. A PE asks for another's when it first uses it, so that starting a job does
 * not take time for every pair. It is given to any process of the same user that knows the socket.
 */
#include "base/file.h"
#include "base/fork.h"
#include "base/text.h"
#include "device/host.h"
#include "shmem/job/job.h"
#include "shmem/memory/memory.h"

#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int controls_fd = -1;
static uint64_t controls_size;

static void name_socket(int pe, char address[ADDRESS_CAPACITY]) {
    text_format(address, ADDRESS_CAPACITY, "@carpool-pe-%016" PRIx64 "-%d", job.id.name, pe);
}

int neighbours_listen(void) {
    char address[ADDRESS_CAPACITY];
    name_socket(job.me, address);
    int fd = unix_listen(address, SOCK_SEQPACKET);
    return fd == -EADDRINUSE ? fail(EADDRINUSE, "another process is PE %d", job.me) : fd;
}

static bool is_own_user(int fd) {
    struct ucred who;
    return unix_credentials(fd, &who) == 0 && who.uid == geteuid();
}

/* Two messages, which fit in the socket: the control areas, if this PE has made them, and then the
 * heap and the globals. */
void neighbours_serve(int listener) {
    int fd = socket_accept(listener);
    if (fd == -EMFILE || fd == -ENFILE)
        die("serving a neighbour", "this process has run out of file descriptors");
    if (fd >= 0 && is_own_user(fd)) {
        fd_list own = {.count = 1 + (globals_fd() >= 0), .fds = {heap_fd(), globals_fd()}};
        bool leads = world.pes[world.me].leader == world.me;
        socket_send(fd, "c", 1, leads ? &(fd_list){.count = 1, .fds = {controls_fd}} : NULL);
        socket_send(fd, "m", 1, &own);
    }
    fd_close(&fd);
}

static int receive(int fd, fd_list *fds) {
    char kind = 0;
    wait_for_fd(fd, POLLIN, NEVER);
    if (socket_receive(fd, &kind, 1, fds) == 1 && !fds->truncated)
        return 0;
    return fds->truncated ? fail(EMFILE, "this process has run out of file descriptors")
                          : fail(ECONNRESET, "it closed the connection");
}

static int fetch(int pe, fd_list *controls, fd_list *own) {
    char address[ADDRESS_CAPACITY];
    name_socket(pe, address);
    int fd = unix_connect(address, SOCK_SEQPACKET, NEVER);
    int status = fd < 0            ? fd
                 : is_own_user(fd) ? receive(fd, controls)
                                   : fail(EACCES, "another user has its socket");
    if (status == 0)
        status = receive(fd, own);
    fd_close(&fd);
    return status;
}

/* A core dump would fill in every hole. */
static int map(int fd, uint64_t size, _Atomic(char *) *base) {
    void *address = NULL;
    int status = host_map_part(fd, 0, size, CARPOOL_READ_WRITE, &address);
    if (status == 0) {
        madvise(address, size, MADV_DONTDUMP);
        atomic_store_explicit(base, address, memory_order_release);
    }
    return status;
}

int neighbour_map(int pe) {
    window *window = &world.windows[pe];
    fd_list controls = {0}, own = {0};
    int status = 0;
    pthread_mutex_lock(&lock);
    if (!atomic_load_explicit(&window->heap, memory_order_relaxed)) {
        status = fetch(pe, &controls, &own);
        if (status == 0 && own.count > 1 && world.pes[pe].same_program)
            status = map(own.fds[1], world.globals_size, &window->globals);
        if (status == 0)
            status = map(own.fds[0], world.heap_span, &window->heap);
    }
    pthread_mutex_unlock(&lock);
    fd_list_close(&controls);
    fd_list_close(&own);
    return status;
}

int neighbours_open(void) {
    const pe_facts *mine = &world.pes[world.me];
    fd_list controls = {0}, own = {0};
    _Atomic(char *) base = NULL;
    controls_size = 0;
    for (int pe = 0; pe < job.size; pe++)
        controls_size += is_neighbour(pe) ? CONTROL_SIZE : 0;
    int status = mine->leader == world.me ? 0 : fetch(mine->leader, &controls, &own);
    if (status == 0)
        controls_fd = controls.count ? fd_list_take(&controls)
                                     : memfd_sized("carpool-control", controls_size);
    fd_list_close(&controls);
    fd_list_close(&own);
    if (status == 0)
        status = controls_fd < 0 ? controls_fd : map(controls_fd, controls_size, &base);
    if (status < 0)
        return fail_while(status, "cannot share memory with PE %d", mine->leader);
    world.controls = base;
    world.control = world.controls + mine->place * CONTROL_SIZE;
    atomic_init(&world.windows[world.me].heap, world.heap);
    atomic_init(&world.windows[world.me].globals, world.globals);
    return 0;
}

void neighbours_close(void) {
    for (int pe = 0; world.windows && pe < job.size; pe++) {
        char *heap = world.windows[pe].heap, *globals = world.windows[pe].globals;
        if (pe != world.me && heap)
            host_unmap_part(heap, world.heap_span);
        if (pe != world.me && globals)
            host_unmap_part(globals, world.globals_size);
    }
    if (world.controls)
        host_unmap_part(world.controls, controls_size);
    fd_close(&controls_fd);
}
