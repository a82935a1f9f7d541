/* Writing the variants of an OpenCL C program. What is added is valid OpenCL C 1.0, and leaves
 * every line its number. */
#include "base/printout.h"
#include "preempt/rewrite/definition.h"
#include "preempt/rewrite/source.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* It comes first, so that it sees the true work-item functions. */
static const char guard_functions[] =
    "int carpool_is_first(void) {\n"
    "    return get_local_id(0) == 0 && get_local_id(1) == 0 && get_local_id(2) == 0;\n"
    "}\n"
    "int carpool_begins(__global volatile const uint *carpool_open, __global uchar *carpool_begun) "
    "{\n"
    "    carpool_begun += get_group_id(0) + get_num_groups(0) * (get_group_id(1) + "
    "get_num_groups(1) * get_group_id(2));\n"
    "    if (*carpool_begun || !*carpool_open)\n"
    "        return 0;\n"
    "    return *carpool_begun = 1;\n"
    "}\n";

static const char guard_parameters[] =
    "__global volatile const uint *carpool_open, __global uchar *carpool_begun";

/* One item decides for its group. A jump, not a block, because local variables must be declared
 * in the kernel's outermost scope. */
static const char guard_prologue[] =
    " __local int carpool_goes;"
    " if (carpool_is_first()) carpool_goes = carpool_begins(carpool_open, carpool_begun);"
    " barrier(CLK_LOCAL_MEM_FENCE); if (!carpool_goes) goto carpool_end; ";
static const char guard_epilogue[] = " carpool_end: barrier(CLK_LOCAL_MEM_FENCE); ";

/* Not from the slice's offset: PoCL's compiler assumes that a small launch has a small one. */
static const char offset_functions[] =
    "size_t carpool_group_id(uint carpool_d) {\n"
    "    return (get_global_id(carpool_d) - get_local_id(carpool_d) - "
    "carpool_global_offset(carpool_d)) / get_local_size(carpool_d);\n"
    "}\n"
    "#define get_group_id carpool_group_id\n"
    "#define get_global_offset carpool_global_offset\n";

static const char size_functions[] =
    "size_t carpool_num_groups(uint carpool_d) {\n"
    "    return carpool_global_size(carpool_d) / get_local_size(carpool_d);\n"
    "}\n"
    "#define get_num_groups carpool_num_groups\n"
    "#define get_global_size carpool_global_size\n";

static const char linear_functions[] =
    "size_t carpool_place(uint carpool_d) {\n"
    "    return get_global_id(carpool_d) - carpool_global_offset(carpool_d);\n"
    "}\n"
    "size_t carpool_global_linear_id(void) {\n"
    "    return carpool_place(0) + carpool_global_size(0) * (carpool_place(1) + "
    "carpool_global_size(1) * carpool_place(2));\n"
    "}\n"
    "#define get_global_linear_id carpool_global_linear_id\n";

static void write_table(FILE *out, const char *name, const uint64_t values[3], int beyond) {
    fprintf(out, "size_t carpool_global_%s(uint carpool_d) {\n    return", name);
    for (int i = 0; i < 3; i++)
        fprintf(out, " carpool_d == %d ? %" PRIu64 "u :", i, values[i]);
    fprintf(out, " %du;\n}\n", beyond);
}

static void write_prelude(FILE *out, const launch_shape *shape, bool guard) {
    if (guard)
        fputs(guard_functions, out);
    if (shape->fakes_offset) {
        write_table(out, "offset", shape->offset, 0);
        fputs(offset_functions, out);
    }
    if (shape->fakes_size) {
        write_table(out, "size", shape->size, 1);
        fputs(size_functions, out);
    }
    if (shape->fakes_offset && shape->fakes_size)
        fputs(linear_functions, out);
    fputs("#line 1\n", out);
}

/* Copies the source up to a token, and then adds text. */
static void copy_until(FILE *out, const char **from, const char *until, const char *added) {
    fwrite(*from, 1, (size_t)(until - *from), out);
    fputs(added, out);
    *from = until;
}

static void write_guarded(FILE *out, const char **from, const definition *kernel) {
    const token *only = kernel->open + 1;
    bool is_void = only + 1 == kernel->close && token_is(only, "void");
    if (is_void) {
        copy_until(out, from, only->text, "");
        *from += only->length;
    }
    copy_until(out, from, kernel->close->text, is_void || only == kernel->close ? "" : ", ");
    fputs(guard_parameters, out);
    copy_until(out, from, kernel->close[1].text + 1, guard_prologue);
    for (const token *each = kernel->close; each < kernel->end; each++) {
        if (each->in_directive || !token_is(each, "return"))
            continue;
        copy_until(out, from, each->text, "goto carpool_end");
        *from += each->length;
    }
    copy_until(out, from, kernel->end->text, guard_epilogue);
}

char *source_rewrite(const char *source, const char *kernel, const launch_shape *shape,
                     bool guard) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    source += strncmp(source, byte_order_mark, 3) == 0 ? 3 : 0;
    tokens all = {0};
    definition own = {0};
    printout text = {0};
    bool ready =
        !guard || (tokens_read(source, LANGUAGE_C, &all) && find_kernel(&all, kernel, &own));
    FILE *out = ready ? printout_open(&text) : NULL;
    if (out) {
        write_prelude(out, shape, guard);
        if (guard)
            write_guarded(out, &source, &own);
        fputs(source, out);
    }
    free(all.first);
    return printout_finish(&text, true);
}
