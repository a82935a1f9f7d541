/* How 'carpool export' offers a segment. It is a region of the same name, whose metadata is a
 * label. The label names a second region, the manifest: a checksum for each piece of the segment,
 * and then its encoded table. Later versions add fields at the end of the label. */
#pragma once

#include <stdint.h>

#define EXPORT_MAGIC "carpool export"
#define EXPORT_PIECE ((uint64_t)8 << 20)

/* Poly1305 under a fixed key: fast, and proof against accidents, not against tampering. */
typedef struct checksum {
    uint8_t bytes[16];
} checksum;

typedef struct export_label {
    char magic[16];
    char manifest[48];
    checksum of_manifest;
    uint32_t writable;
    uint32_t unused;
} export_label;

_Static_assert(sizeof(export_label) == 88, "the wire layout");
