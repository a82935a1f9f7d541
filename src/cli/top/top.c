#include "cli/cli.h"

int command_top(const arguments *arguments) {
    (void)arguments;
    return fail(ENOTSUP, "not written yet");
}
