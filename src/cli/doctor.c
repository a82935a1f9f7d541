#include "cli/cli.h"

int command_doctor(const arguments *arguments) {
    (void)arguments;
    return fail(ENOTSUP, "not written yet");
}
