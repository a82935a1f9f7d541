/* Moves the executable's writable data onto a memfd, at the same addresses, for neighbours to map.
 *
 * A write by another thread during the move would be lost. So a program that is linked with the
 * library is moved as it is loaded, before it has threads. Any other is moved when it initializes,
 * if it has none. A forked child gets a private copy. */
#include "base/file.h"
#include "base/text.h"
#include "device/host.h"
#include "shmem/memory/memory.h"

#include <fcntl.h>
#include <link.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAX_PIECES 8
#define PAGE_IS_THERE ((uint64_t)3 << 62) /* present or swapped, in /proc/self/pagemap */

/* A sanitizer in the program would object to reading the gaps between its globals. */
#define UNSEEN __attribute__((no_sanitize("address", "thread")))

static struct dl_phdr_info program;
static zone pieces[MAX_PIECES];
static char *zeros_from[MAX_PIECES]; /* the part of each that the file does not fill */
static size_t piece_count;
static char *origin; /* the address of the memfd's first byte */
static uint64_t span;
static int fd = -1;
static ino_t inode;
static bool moved;
static _Thread_local char *snapshot;

static int take_first(struct dl_phdr_info *info, size_t size, void *context) {
    (void)size, (void)context;
    program = *info;
    return 1;
}

static const ElfW(Phdr) * header_of(uint32_t type) {
    for (size_t i = 0; i < program.dlpi_phnum; i++)
        if (program.dlpi_phdr[i].p_type == type)
            return &program.dlpi_phdr[i];
    return NULL;
}

static void find_pieces(void) {
    uint64_t page = host_page_size();
    const ElfW(Phdr) *fixed = header_of(PT_GNU_RELRO);
    for (size_t i = 0; i < program.dlpi_phnum && piece_count < MAX_PIECES; i++) {
        const ElfW(Phdr) *each = &program.dlpi_phdr[i];
        uint64_t start = each->p_vaddr, end = start + each->p_memsz;
        if (fixed && fixed->p_vaddr - start < each->p_memsz)
            start = fixed->p_vaddr + fixed->p_memsz;
        if (each->p_type != PT_LOAD || !(each->p_flags & PF_W) || start >= end)
            continue;
        zone *piece = &pieces[piece_count];
        piece->address = as_pointer(program.dlpi_addr + start / page * page);
        piece->size = round_up(end, page) - start / page * page;
        text_format(piece->name, sizeof piece->name, "globals %zu", piece_count);
        zeros_from[piece_count++] = as_pointer(program.dlpi_addr + each->p_vaddr + each->p_filesz);
        origin = pieces[0].address;
        span = (uint64_t)(piece->address - origin) + piece->size;
    }
}

UNSEEN static bool is_zero(const char *page, uint64_t size) {
    for (const volatile long *word = (const long *)page; (const char *)word < page + size; word++)
        if (*word)
            return false;
    return true;
}

/* Pages that were never touched are not even read: a program may have gigabytes of them. */
static bool copy_piece(size_t index, int to, int pagemap) {
    uint64_t page = host_page_size(), entries[512];
    bool known = false;
    for (uint64_t i = 0; i < pieces[index].size / page; i++) {
        char *at = pieces[index].address + i * page;
        if (i % COUNT_OF(entries) == 0)
            known = pread(pagemap, entries, sizeof entries,
                          (off_t)((uintptr_t)at / page * sizeof *entries)) == sizeof entries;
        bool untouched =
            known && at >= zeros_from[index] && !(entries[i % COUNT_OF(entries)] & PAGE_IS_THERE);
        if (!untouched && !is_zero(at, page) &&
            syscall(SYS_pwrite64, to, at, page, at - origin) != (long)page)
            return false;
    }
    return true;
}

static void move(void) {
    sigset_t all, before;
    struct stat facts;
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(RLIMIT_FSIZE, &limit);
    int fresh = span && span <= limit.rlim_cur
                    ? memfd_create("carpool-globals", MFD_CLOEXEC | MFD_ALLOW_SEALING)
                    : -1;
    int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool done = fresh >= 0 && ftruncate(fresh, (off_t)span) == 0 && fstat(fresh, &facts) == 0 &&
                fcntl(fresh, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0;
    for (size_t i = 0; i < piece_count && done; i++)
        done = copy_piece(i, fresh, moved ? -1 : pagemap);
    for (const zone *piece = pieces; piece < pieces + piece_count && done; piece++)
        moved |= done = syscall(SYS_mmap, piece->address, piece->size, PROT_READ | PROT_WRITE,
                                MAP_SHARED | MAP_FIXED, fresh, piece->address - origin) != -1;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    /* Not among the standard three, if the program was started without them. */
    fd = done ? fcntl(fresh, F_DUPFD_CLOEXEC, 3) : -1;
    inode = done ? facts.st_ino : 0;
    close(fresh);
    close(pagemap);
}

/* A program may close every fd that it does not know. */
static bool has_fd(void) {
    struct stat facts;
    return fd >= 0 && fstat(fd, &facts) == 0 && facts.st_ino == inode &&
           (uint64_t)facts.st_size == span;
}

UNSEEN static void copy_words(char *to, const char *from, uint64_t size) {
    for (uint64_t i = 0; i < size / sizeof(long); i++)
        if (((const volatile long *)from)[i])
            ((long *)to)[i] = ((const volatile long *)from)[i];
}

static void take_snapshot(void) {
    snapshot = !moved ? MAP_FAILED
                      : mmap(NULL, span, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (snapshot == MAP_FAILED)
        return;
    if (!has_fd()) {
        for (const zone *piece = pieces; piece < pieces + piece_count; piece++)
            copy_words(snapshot + (piece->address - origin), piece->address, piece->size);
        return;
    }
    for (off_t at = 0, end = 0; (at = lseek(fd, end, SEEK_DATA)) >= 0;) {
        end = lseek(fd, at, SEEK_HOLE);
        if (end < 0 || file_read_at(fd, snapshot + at, (size_t)(end - at), (uint64_t)at) < 0)
            break;
    }
}

static void drop_snapshot(void) {
    if (snapshot != MAP_FAILED)
        munmap(snapshot, span);
}

/* A child that cannot have its own globals must not run on its parent's. */
static void adopt_snapshot(void) {
    for (const zone *piece = pieces; moved && piece < pieces + piece_count; piece++) {
        if (snapshot == MAP_FAILED ||
            mremap(snapshot + (piece->address - origin), piece->size, piece->size,
                   MREMAP_MAYMOVE | MREMAP_FIXED, piece->address) == MAP_FAILED) {
            warn("fork", "there is no memory for the child's globals");
            _exit(1);
        }
    }
    drop_snapshot();
    if (has_fd())
        close(fd);
    fd = -1;
    bool may_become_a_pe = moved && !world.size;
    moved = false;
    if (may_become_a_pe)
        move();
}

static bool is_linked_with_us(void) {
    const ElfW(Phdr) *header = header_of(PT_DYNAMIC);
    const ElfW(Dyn) *first = header ? as_pointer(program.dlpi_addr + header->p_vaddr) : NULL;
    const char *strings = NULL;
    for (const ElfW(Dyn) *each = first; each && each->d_tag != DT_NULL; each++)
        if (each->d_tag == DT_STRTAB) /* which only some loaders relocate */
            strings = as_pointer(each->d_un.d_ptr +
                                 (each->d_un.d_ptr < program.dlpi_addr ? program.dlpi_addr : 0));
    for (const ElfW(Dyn) *each = first; strings && each->d_tag != DT_NULL; each++)
        if (each->d_tag == DT_NEEDED && strstr(strings + each->d_un.d_val, "libcarpool-shmem"))
            return true;
    return false;
}

/* These fork handlers come before the program's own, so they run closest to the fork. */
__attribute__((constructor)) static void at_load(void) {
    int code = errno;
    dl_iterate_phdr(take_first, NULL);
    find_pieces();
    if (pthread_atfork(take_snapshot, drop_snapshot, adopt_snapshot))
        piece_count = span = 0;
    if (is_linked_with_us())
        move();
    errno = code;
}

static bool has_one_thread(void) {
    struct stat tasks;
    return stat("/proc/self/task", &tasks) == 0 && tasks.st_nlink == 3;
}

void globals_open(void) {
    if (!has_fd() && has_one_thread())
        move();
    world.globals = origin;
    world.globals_size = has_fd() ? span : 0;
}

int globals_fd(void) {
    return world.globals_size ? fd : -1;
}

zone *globals_zones(size_t *count) {
    *count = world.globals_size ? piece_count : 0;
    return pieces;
}

zone *globals_zone(const void *address, size_t size) {
    for (zone *piece = pieces; world.globals_size && piece < pieces + piece_count; piece++)
        if (range_fits((uintptr_t)address - (uintptr_t)piece->address, MAX(size, 1), piece->size))
            return piece;
    return NULL;
}

bool globals_are_constant(const void *address, size_t size) {
    for (size_t i = 0; i < program.dlpi_phnum; i++) {
        const ElfW(Phdr) *each = &program.dlpi_phdr[i];
        if (each->p_type == PT_LOAD && !(each->p_flags & PF_W) &&
            range_fits((uintptr_t)address - program.dlpi_addr - each->p_vaddr, size, each->p_memsz))
            return true;
    }
    return false;
}

/* The notes have the build's id. */
uint64_t globals_signature(void) {
    uint64_t hash = hash_bytes(world.globals_size + 1, program.dlpi_phdr,
                               program.dlpi_phnum * sizeof *program.dlpi_phdr);
    for (size_t i = 0; i < program.dlpi_phnum; i++)
        if (program.dlpi_phdr[i].p_type == PT_NOTE)
            hash = hash_bytes(hash, as_pointer(program.dlpi_addr + program.dlpi_phdr[i].p_vaddr),
                              program.dlpi_phdr[i].p_memsz);
    return hash;
}
