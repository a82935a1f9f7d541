/* The double's cuGetProcAddress(), which answers by the header's own versions. */
#include "cuda_double.h"
#include "entry_points.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#define REMEMBERED 4096

/* Where a caller that is not on the stack put each answer, to see later what it was really given.
 */
static struct {
    const entry_point *found;
    void **place;
} answers[REMEMBERED];
static _Atomic size_t answer_count;

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *verdict) {
    const entry_point *best = NULL;
    bool per_thread = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    for (const entry_point *each = entry_points; each->name; each++)
        if (strcmp(each->name, name) == 0 && each->version <= version &&
            (per_thread || !each->per_thread) &&
            (!best || each->version * 2 + each->per_thread > best->version * 2 + best->per_thread))
            best = each;
    *function = best ? (void *)best->function : NULL;
    if (verdict)
        *verdict = best ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    size_t index = best && dladdr(function, &(Dl_info){0}) ? answer_count++ : REMEMBERED;
    if (index < REMEMBERED) {
        answers[index].found = best;
        answers[index].place = function;
    }
    return CUDA_SUCCESS;
}

/* Prints, for each, the symbol that was found, and the library and symbol that are now there. */
void double_print_answers(void) {
    for (size_t i = 0; i < MIN(answer_count, REMEMBERED); i++) {
        Dl_info found, given;
        if (dladdr((void *)answers[i].found->function, &found) && dladdr(*answers[i].place, &given))
            printf("%s %s %s\n", found.dli_sname, basename(given.dli_fname), given.dli_sname);
    }
    fflush(stdout);
}
