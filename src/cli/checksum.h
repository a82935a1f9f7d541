/* The checksums of export and pull. */
#pragma once

#include "protocol/export.h"

#include <carpool.h>

checksum checksum_of(const void *bytes, size_t size);

/* A segment's pieces, on any device. */
uint64_t piece_count(uint64_t size);
carpool_span piece_at(uint64_t size, size_t index);
int checksum_of_piece(const carpool_segment *segment, size_t index, checksum *sum);

typedef struct checksum_text {
    char text[2 * sizeof(checksum) + 1];
} checksum_text;

checksum_text checksum_format(checksum sum);
