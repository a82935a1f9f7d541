/* A sweep runs one operation again and again, with a fault one step later each time. */
#pragma once

#include <carpool.h>

#define UNIT ((uint64_t)2 << 20) /* the pool has six, and the witness four */
#define SMALL 5000

typedef struct operation {
    const char *name;
    void (*run)(void); /* in a process of its own; it closes all that it opens */
} operation;

extern const operation operations[];
extern const char *device;

/* The steps between these two are swept. */
void arm(void);
void disarm(void);

_Noreturn void give_up(const char *what, int line);
#define CHECK(condition) ((condition) ? (void)0 : give_up(#condition, __LINE__))

/* A call may fail once, with a message, if a fault has struck. Then it must succeed. */
bool is_excused(void);
#define STEP(call) CHECK((call) == 0 || (is_excused() && (call) == 0))

/* Memory of SMALL bytes or more, marked at both ends. */
void mark(void *address, uint64_t size, uint64_t value);
bool is_marked(const void *address, uint64_t size, uint64_t value);

/* With a table, and marked with its version. */
void publish(const char *name, uint64_t version);
bool is_whole(const carpool_segment *segment);

/* A tenant that is there throughout. The second gives false while things are not yet in order. */
void witness_begin(void);
bool witness_check(bool last_chance);
