#include "cli/checksum.h"

#include "base/error.h"
#include "base/util.h"
#include "device/device.h"

#include <sodium.h>
#include <stdlib.h>

checksum checksum_of(const void *bytes, size_t size) {
    static const char key[crypto_onetimeauth_poly1305_KEYBYTES + 1] =
        "Carpool checksums are not secret";
    checksum sum;
    crypto_onetimeauth_poly1305(sum.bytes, bytes, size, (const uint8_t *)key);
    return sum;
}

uint64_t piece_count(uint64_t size) {
    return size / EXPORT_PIECE + (size % EXPORT_PIECE != 0);
}

carpool_span piece_at(uint64_t size, size_t index) {
    uint64_t start = index * EXPORT_PIECE;
    return (carpool_span){start, start, MIN(EXPORT_PIECE, size - start)};
}

int checksum_of_piece(const carpool_segment *segment, size_t index, checksum *sum) {
    const carpool_segment_info *info = carpool_segment_describe(segment);
    const device_kind *kind = device_kind_of(info->device);
    carpool_span piece = piece_at(info->size, index);
    const char *bytes = (const char *)carpool_segment_address(segment) + piece.local_offset;
    if (!kind || kind->on_host) {
        *sum = checksum_of(bytes, piece.length);
        return 0;
    }
    char *copy = malloc(piece.length);
    int status =
        copy ? carpool_memory_copy(info->device, copy, bytes, piece.length) : fail_no_memory();
    if (status == 0)
        *sum = checksum_of(copy, piece.length);
    free(copy);
    return status;
}

checksum_text checksum_format(checksum sum) {
    checksum_text result;
    sodium_bin2hex(result.text, sizeof result.text, sum.bytes, sizeof sum.bytes);
    return result;
}
