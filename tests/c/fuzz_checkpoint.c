/* A libFuzzer target for the safetensors reader, and for the table that a segment gets from it.
 *
 * Each byte from 128 stands for a piece of a header, so that the fuzzer soon writes valid ones. */
#include "base/file.h"
#include "base/printout.h"
#include "base/text.h"
#include "base/util.h"
#include "formats/checkpoint.h"
#include "fuzz.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define TENSOR(name, dtype, shape, span)                                                           \
    "\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":[" shape "],\"data_offsets\":[" span "]},"

// clang-format off
static const char *const words[] = {
    TENSOR("a", "F32", "2,2", "0,16"), TENSOR("b", "U8", "16", "16,32"),
    TENSOR("c", "BF16", "0,3", "0,0"), TENSOR("d", "I64", "", "8,16"),
    TENSOR("e", "F4", "4", "32,34"), TENSOR("f", "U8", "4611686018427387904,4", "0,0"),
    TENSOR("g", "U8", "9223372036854775807", "0,9223372036854775807"),
    "\"__metadata__\":{\"k\":\"v\"},", "\"__metadata__\":", "\"h\":{\"dtype\":\"F16\",\"shape\":[",
    "],\"data_offsets\":[", "]},", "-1", "1e99", "null", "\\u0000", "\\ud800"};
// clang-format on

/* The first byte is the size of the data, the second bends the header's length, and the last two
 * overwrite one of its bytes. */
static int write_file(const uint8_t *data, size_t size) {
    printout text;
    REQUIRE(printout_open(&text));
    fputc('{', text.out);
    for (size_t i = 2; i < size - 2; i++) {
        if (data[i] < 128)
            fputc(data[i], text.out);
        else
            fputs(words[data[i] % COUNT_OF(words)], text.out);
    }
    char *header = printout_finish(&text, true);
    header[text.size - 1] = '}';
    if (data[size - 2] < text.size)
        header[data[size - 2]] = (char)data[size - 1];
    uint64_t length = text.size + (data[1] < 192 ? 0 : (uint64_t)1 << data[1] % 64);
    int fd = memfd_create("checkpoint", MFD_CLOEXEC);
    REQUIRE(file_write_at(fd, &length, 8, 0) == 0 && file_write_at(fd, header, text.size, 8) == 0);
    REQUIRE(ftruncate(fd, (off_t)(8 + text.size) + data[0] % 18 * 2L) == 0);
    free(header);
    return fd;
}

static void check_plan(const checkpoint *plan) {
    uint64_t end = 0, file_size = plan->files[0].size;
    for (const checkpoint_run *run = plan->runs; run && run < plan->runs + plan->run_count; run++) {
        REQUIRE(run->size <= file_size && run->file_offset <= file_size - run->size);
        REQUIRE(run->offset >= end && (end = run->offset + run->size) <= plan->size);
    }
    for (size_t i = 0; i < plan->table.tensors.count; i++) {
        const carpool_tensor *tensor = table_tensor(&plan->table, i);
        REQUIRE(tensor->size <= plan->size && tensor->offset <= plan->size - tensor->size);
    }
}

/* Whole, and then with a byte changed, as another user might have written it. */
static void check_table(const checkpoint *plan, uint8_t place, uint8_t value) {
    char *bytes = NULL;
    size_t size = 0;
    table read = {0};
    REQUIRE(table_encode(&plan->table, &bytes, &size) == 0);
    REQUIRE(table_decode(&read, bytes, size, plan->size) == 0);
    REQUIRE(read.tensors.count == plan->table.tensors.count);
    table_clear(&read);
    if (size)
        bytes[place % size] = (char)value;
    if (table_decode(&read, bytes, size, plan->size) == 0)
        check_plan(&(checkpoint){plan->files, .table = read, .size = plan->size});
    table_clear(&read);
    free(bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 5)
        return 0;
    char path[32];
    int fd = write_file(data, size);
    text_format(path, sizeof path, "/proc/self/fd/%d", fd);
    checkpoint plan = {0};
    if (checkpoint_open(&plan, path) == 0) {
        check_plan(&plan);
        check_table(&plan, data[1], data[size - 1]);
    }
    checkpoint_close(&plan);
    close(fd);
    return 0;
}
