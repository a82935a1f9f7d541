/* Copying that bypasses the cache, for batches too large to stay in it. */
#pragma once

#include <stddef.h>

/* The areas must not overlap. Other threads may see the bytes only after copy_streaming_end(). */
void copy_streaming(void *to, const void *from, size_t size);
void copy_streaming_end(void);

/* The instructions that this processor gets: "avx2", "sse2" or "portable". */
const char *copy_streaming_kind(void);

/* The variants, for tests. */
typedef struct copy_variant {
    const char *kind;
    void (*copy_lines)(char *to, const char *from, size_t lines); /* `to` is aligned to a line */
} copy_variant;

/* Those that this processor can run, best first; the last is "portable". */
const copy_variant *copy_variants(void);
void copy_streaming_with(const copy_variant *variant, void *to, const void *from, size_t size);
