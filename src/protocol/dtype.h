/* Element types, and the arithmetic of tensor layouts. */
#pragma once

#include <carpool.h>

typedef struct dtype {
    const char *name; /* as safetensors spells it */
    uint8_t bits;     /* below 8, elements are packed */
    uint8_t dlpack_code;
    const char *buffer_format; /* for Python: opaque bytes if it has no such type; NULL if packed */
} dtype;

/* NULL if there is none. */
const dtype *dtype_at(size_t index);

/* Checks a tensor's dtype, shape and strides, and gives the bytes that it spans. */
int tensor_span(const carpool_tensor *tensor, uint64_t *size);
