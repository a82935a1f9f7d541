/* Runs the kernels of kernels.h, in whichever language. */
#pragma once

#include <stddef.h>

#define GROUP_ITEMS 20
#define GROUP_WORDS 32768

typedef struct kernel_run {
    const char *name;
    long *words;
    unsigned long team;
} kernel_run;

/* The second gives the first word of the kernel's plain memory. */
typedef struct language {
    void (*start)(const kernel_run *run);
    long (*finish)(void);
} language;

void run_kernels(const language *language);
extern const language on_threads;
