/* The table that entry_points.py writes. It ends with zeros. */
#pragma once

#define NOT_SUPPORTED 801

typedef struct entry_point {
    const char *name;
    int version, per_thread;
    int (*function)(void);
} entry_point;

extern const entry_point entry_points[];
