/* What the fuzzers share. */
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition) ((condition) ? (void)0 : (fputs(#condition "\n", stderr), abort()))

/* What is left of the input. Past its end it reads as zeros. */
typedef struct input {
    const uint8_t *bytes;
    size_t size;
} input;

static inline uint8_t input_take(input *input) {
    return input->size ? (input->size--, *input->bytes++) : 0;
}
