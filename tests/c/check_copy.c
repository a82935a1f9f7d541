/* Every variant of the streaming copy, at every alignment. It needs no library, so that it can also
 * be built for other processors and run in an emulator. */
#include "base/copy.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#define ROOM 1200

static bool copies_exactly(const copy_variant *variant, size_t to_at, size_t from_at, size_t size) {
    static _Alignas(64) unsigned char from[ROOM], to[ROOM], expected[ROOM];
    for (size_t i = 0; i < ROOM; i++)
        from[i] = (unsigned char)(i % 251 + 1);
    memset(to, 0, ROOM);
    memset(expected, 0, ROOM);
    memcpy(expected + to_at, from + from_at, size);
    copy_streaming_with(variant, to + to_at, from + from_at, size);
    copy_streaming_end();
    return memcmp(to, expected, ROOM) == 0;
}

int main(void) {
    static const size_t sizes[] = {0, 1, 63, 255, 256, 257, 319, 320, 321, 511, 512, 1023, 1024};
    for (const copy_variant *variant = copy_variants();; variant++) {
        for (size_t at = 0; at < 65; at++) {
            for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
                if (copies_exactly(variant, at, at * 7 % 64, sizes[i]))
                    continue;
                printf("%s is wrong for %zu bytes to offset %zu\n", variant->kind, sizes[i], at);
                return 1;
            }
        }
        printf("%s is exact\n", variant->kind);
        if (strcmp(variant->kind, "portable") == 0)
            return 0;
    }
}
