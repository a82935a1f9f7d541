/* Failures are a negative errno and a message for the thread. Whoever first knows the cause words
 * it; callers may say in front of it what they were doing. */
#pragma once

#include "base/private.h"

#include <errno.h>

#define PRINTF_LIKE(index) __attribute__((format(printf, (index), (index) + 1)))

void error_set(const char *format, ...) PRINTF_LIKE(1);
int error_set_from_errno(const char *format, ...) PRINTF_LIKE(1);
void error_prepend(const char *format, ...) PRINTF_LIKE(1);

static inline int error_status(int code) {
    int status = -code;
    return status < 0 ? status : -EIO;
}

/* Each is an expression whose value is the status to return. */
#define fail(code, ...) (error_set(__VA_ARGS__), -(code))
#define fail_errno(...) error_status(error_set_from_errno(__VA_ARGS__))
#define fail_while(status, ...) (error_prepend(__VA_ARGS__), (status))
#define fail_no_memory() fail(ENOMEM, "the process is out of memory")

/* Carries a failure across clean-up calls, or to another thread. */
typedef struct saved_error {
    char text[ERROR_CAPACITY];
} saved_error;

void error_save(saved_error *saved);
void error_restore(const saved_error *saved);

/* Copies a caller's option struct, of any release or NULL, over a zeroed one of this release. */
int options_read(void *ours, size_t size, const void *theirs);
