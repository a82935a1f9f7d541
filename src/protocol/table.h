/* A segment's table: its tensors, metadata and key. The daemon keeps it as a blob and never reads
 * it; whoever attaches checks all of it, since another user may have written it. */
#pragma once

#include <carpool.h>

#define TABLE_LIMIT ((uint64_t)128 << 20)

/* Entries of one kind, in the order added. Each is one allocation that never moves. */
typedef struct entry_list {
    struct table_entry **entries;
    size_t count;
    void *by_name;
} entry_list;

/* Zero is an empty table. */
typedef struct table {
    entry_list tensors;
    entry_list metadata;
    char *key;
} table;

int table_add_tensor(table *table, const carpool_tensor *tensor, uint64_t segment_size);
int table_add_metadata(table *table, const char *name, const char *value);
int table_set_key(table *table, const char *key);

const carpool_tensor *table_tensor(const table *table, size_t index);
const carpool_tensor *table_find_tensor(const table *table, const char *name);
const char *table_metadata(const table *table, size_t index, const char **name);

/* The caller frees *bytes. An empty table has no bytes. */
int table_encode(const table *table, char **bytes, size_t *size);

/* Adds to an empty table, which the caller clears even after a failure. */
int table_decode(table *table, const char *bytes, size_t size, uint64_t segment_size);
void table_clear(table *table);
