/* Checking addresses and PEs, and reporting what is wrong. */
#include "shmem/world.h"

#include "base/text.h"
#include "shmem/job/job.h"
#include "shmem/kernels/kernels.h"
#include "shmem/memory/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

struct world world;
bool has_been_initialized;

static void report(const char *call, const char *format, va_list arguments) {
    char text[2 * ERROR_CAPACITY];
    vsnprintf(text, sizeof text, format, arguments);
    if (job.size)
        dprintf(2, "carpool: PE %d: %s: %s\n", job.me, call, text);
    else
        dprintf(2, "carpool: %s: %s\n", call, text);
}

void warn(const char *call, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    report(call, format, arguments);
    va_end(arguments);
}

void die(const char *call, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    report(call, format, arguments);
    va_end(arguments);
    job_abort();
}

void require_world(const char *call) {
    if (!world.size)
        die(call, "OpenSHMEM is not initialized: %s",
            has_been_initialized ? "it has been finalized, or this is a PE's forked child"
                                 : "call shmem_init first");
}

void require_pe(const char *call, int pe) {
    require_world(call);
    if ((unsigned)pe >= world.size)
        die(call, "there is no PE %d; the job has %u", pe, world.size);
}

void *require_memory(const char *call, size_t count, size_t size) {
    void *memory = calloc(MAX(count, 1), size);
    if (!memory)
        die(call, "the process is out of memory");
    return memory;
}

bool is_symmetric(const void *address, size_t size, int pe) {
    return heap_zone(address, size) || (world.pes[pe].same_program && globals_zone(address, size));
}

static _Noreturn void refuse(const char *call, const void *address, size_t size, int pe) {
    if (globals_zone(address, 1) && !world.pes[pe].same_program)
        die(call, "the global at %p is not symmetric with PE %d, which runs another program",
            address, pe);
    if (globals_are_constant(address, 1))
        die(call, "the object at %p is constant", address);
    if (card_has(address, 1))
        die(call, "%p is on the device, where only puts, gets, atomics and waits of the host reach",
            address);
    if (is_symmetric(address, 1, pe))
        die(call, "%zu bytes at %p go past the end of symmetric memory", size, address);
    die(call, "the address %p is not symmetric: it must be from shmem_malloc%s", address,
        world.globals_size ? ", or a global or static variable of the executable"
                           : ", since the executable is not linked with OpenSHMEM, or its globals "
                             "exceed ulimit -f");
}

char *locate(const char *call, const void *address, size_t size, int pe) {
    require_pe(call, pe);
    if (is_within(address, size, world.control, CONTROL_SIZE))
        return is_neighbour(pe) ? world.controls + world.pes[pe].place * CONTROL_SIZE +
                                      ((const char *)address - world.control)
                                : NULL;
    char *found = locate_quickly(address, size, pe);
    if (found)
        return found;
    if (!is_symmetric(address, size, pe))
        refuse(call, address, size, pe);
    if (!is_neighbour(pe))
        return NULL;
    if (neighbour_map(pe) < 0)
        job_lose(call, pe);
    return locate_quickly(address, size, pe);
}

const char *locate_source(const char *call, const void *address, size_t size, int pe) {
    require_pe(call, pe);
    const char *found = locate_quickly(address, size, pe);
    if (found)
        return found;
    return world.pes[pe].same_program && globals_are_constant(address, size)
               ? address
               : locate(call, address, size, pe);
}

ROUTINE(int, shmem_my_pe, (void)) {
    require_world("shmem_my_pe");
    return world.me;
}

ROUTINE(int, shmem_n_pes, (void)) {
    require_world("shmem_n_pes");
    return (int)world.size;
}

SYNONYM(_my_pe, shmem_my_pe)
SYNONYM(_num_pes, shmem_n_pes)

ROUTINE(int, shmem_pe_accessible, (int pe)) {
    require_world("shmem_pe_accessible");
    return (unsigned)pe < world.size && world.pes[pe].same_program;
}

ROUTINE(int, shmem_addr_accessible, (const void *addr, int pe)) {
    require_world("shmem_addr_accessible");
    return (unsigned)pe < world.size && (is_symmetric(addr, 1, pe) || card_has(addr, 1));
}

ROUTINE(void *, shmem_ptr, (const void *dest, int pe)) {
    require_world("shmem_ptr");
    if (!pshmem_addr_accessible(dest, pe))
        return NULL;
    return card_has(dest, 1) ? card_locate(dest, pe) : locate("shmem_ptr", dest, 1, pe);
}

ROUTINE(void, shmem_info_get_version, (int *major, int *minor)) {
    *major = SHMEM_MAJOR_VERSION;
    *minor = SHMEM_MINOR_VERSION;
}

ROUTINE(void, shmem_info_get_name, (char *name)) {
    text_copy(name, SHMEM_MAX_NAME_LEN, SHMEM_VENDOR_STRING);
}

ROUTINE(void, shmem_pcontrol, (int level, ...)) {
    (void)level;
}

ROUTINE(void, shmem_udcflush, (void)) {
}

ROUTINE(void, shmem_udcflush_line, (void *dest)) {
    (void)dest;
}

SYNONYM(shmem_clear_cache_inv, shmem_udcflush)
SYNONYM(shmem_set_cache_inv, shmem_udcflush)
SYNONYM(shmem_clear_cache_line_inv, shmem_udcflush_line)
SYNONYM(shmem_set_cache_line_inv, shmem_udcflush_line)
