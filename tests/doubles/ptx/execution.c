/* Runs a launch: its blocks, their threads and barriers, and their accesses to memory. */
#include "routine.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define RESIDENT 4
#define CALL_DEPTH 16
#define ENDLESS (1 << 24) /* instructions of one thread */

/* Where shared and local memory lie among generic addresses. No allocation is up there. */
#define SHARED_WINDOW ((uint64_t)0xfffe << 48)
#define LOCAL_WINDOW ((uint64_t)0xffff << 48)

typedef struct thread {
    uint64_t *registers;
    unsigned char *memory;
    const instruction *barrier; /* that it waits at */
    size_t next, depth, returns[CALL_DEPTH], age;
    bool exited;
} thread;

typedef struct block {
    thread *threads;
    unsigned char *shared, *storage;
    size_t running, waiting; /* with neither, its place is free */
} block;

struct execution {
    const routine *routine;
    geometry shape;
    char parameters[PARAMETER_BYTES];
    card_stream *stream;
    uint64_t chance, time;
    uint64_t block_count, begun, next_block, stride;
    size_t thread_count, thread_size, resident;
    block blocks[RESIDENT];
    bool failed;
};

static uint64_t pick(execution *job, uint64_t limit) {
    job->chance = job->chance * 6364136223846793005 + 1442695040888963407;
    return (job->chance >> 24) % limit;
}

static void refuse(execution *job, const instruction *at, const char *rule) {
    char text[400];
    const word *name = job->routine->name;
    snprintf(text, sizeof text, "%s (in %.*s, at \"%.*s\")", rule, (int)name->length, name->text,
             (int)strcspn(at->code->text, ";\n"), at->code->text);
    if (!job->failed)
        card_violation(text);
    job->failed = true;
}

static uint64_t value_of(const thread *thread, operand operand) {
    return (thread->registers[operand.index] ^ operand.negated) + operand.number;
}

static void assign(thread *thread, operand target, uint64_t value) {
    thread->registers[target.index < FIRST_DECLARED ? DISCARD : target.index] = value;
}

/* Bytes, which are stored exclusive-ored with the mask. NULL if the access is refused. */
typedef struct place {
    void *bytes;
    uint64_t mask;
} place;

static void *within_variable(const execution *job, const block *block, const thread *thread,
                             space space, uint64_t address, uint64_t size) {
    const routine *routine = job->routine;
    if (space == SHARED && range_fits(address - DYNAMIC_SHARED, size, job->shape.shared_bytes))
        return block->shared + round_up(routine->shared_size, 16) + (address - DYNAMIC_SHARED);
    for (size_t i = 0; i < routine->variable_count; i++) {
        const variable *each = &routine->variables[i];
        if (each->space == space && range_fits(address - each->address, size, each->size))
            return (space == SHARED ? block->shared : thread->memory) + address;
    }
    return NULL;
}

static place locate(execution *job, const block *block, const thread *thread,
                    const instruction *next, uint64_t address, uint64_t size) {
    space space = next->space;
    bool writes = next->operation != LD;
    if (space == GENERIC)
        space = address >= LOCAL_WINDOW ? LOCAL : address >= SHARED_WINDOW ? SHARED : GLOBAL;
    place found = {0};
    if (address % size) {
        refuse(job, next, "a kernel's accesses are aligned");
    } else if (space == GLOBAL) {
        if (!card_overruns(as_pointer(address), size))
            found.bytes = card_reach(job->stream, as_pointer(address), size, writes);
        found.mask = card_place_of(as_pointer(address)) == 1 ? UINT64_MAX / 0xff * CARD_RUBBISH : 0;
        if (!found.bytes)
            refuse(job, next, "a kernel touches only what is allocated, and mapped for its card");
    } else {
        found.bytes = within_variable(job, block, thread, space, (uint32_t)address, size);
        if (!found.bytes)
            refuse(job, next, "a kernel's accesses are within a variable of their space");
    }
    return found;
}

/* Words are read and written whole, since another process may be running a kernel on them. */
// clang-format off
#define BY_WIDTH(bits, action)                                                                     \
    ((bits) == 64 ? action(uint64_t) : (bits) == 32 ? action(uint32_t)                             \
     : (bits) == 16 ? action(uint16_t) : action(uint8_t))
// clang-format on

static uint64_t load(place from, type type) {
#define LOAD(unit) __atomic_load_n((unit *)from.bytes, __ATOMIC_ACQUIRE)
    return as_type(BY_WIDTH(type.bits, LOAD) ^ from.mask, type);
}

static void store(place to, type type, uint64_t value) {
#define STORE(unit) __atomic_store_n((unit *)to.bytes, (unit)(value ^ to.mask), __ATOMIC_RELEASE)
    BY_WIDTH(type.bits, STORE);
}

static bool replace(place at, type type, uint64_t old, uint64_t value) {
#define REPLACE(unit)                                                                              \
    __sync_bool_compare_and_swap((unit *)at.bytes, (unit)(old ^ at.mask), (unit)(value ^ at.mask))
    return BY_WIDTH(type.bits, REPLACE);
}

static void access_memory(execution *job, block *block, thread *thread, const instruction *next,
                          const uint64_t values[]) {
    bool moves = next->operation == LD || next->operation == ST;
    unsigned count = moves ? next->count - 1 : 1, width = MAX(next->type.bits / 8, 1);
    unsigned address = next->operation == LD ? count : next->operation == ATOM;
    place at = locate(job, block, thread, next, values[address], (uint64_t)count * width);
    for (unsigned i = 0; at.bytes && moves && i < count; i++, at.bytes = (char *)at.bytes + width) {
        if (next->operation == LD)
            assign(thread, next->operands[i], load(at, next->type));
        else
            store(at, next->type, values[1 + i]);
    }
    if (moves || !at.bytes)
        return;
    uint64_t inputs[OPERANDS] = {0, values[address + 1], values[address + 2]}, result = 0;
    do {
        inputs[0] = load(at, next->type);
        compute(next, next->inner, inputs, &result);
    } while (!replace(at, next->type, inputs[0], result));
    if (next->operation == ATOM)
        assign(thread, next->operands[0], inputs[0]);
}

static void convert_address(execution *job, thread *thread, const instruction *next,
                            uint64_t address) {
    uint64_t window = next->space == SHARED  ? SHARED_WINDOW
                      : next->space == LOCAL ? LOCAL_WINDOW
                                             : 0;
    if (next->space == PARAM)
        refuse(job, next, "a kernel has only instructions that the double knows");
    assign(thread, next->operands[0], next->modifiers & TO ? address - window : address + window);
}

static void move_vector(thread *thread, const instruction *next, const uint64_t values[]) {
    unsigned count = next->count - 1;
    type part = {next->type.bits / count, false};
    uint64_t whole = 0;
    for (unsigned i = 0; i < count; i++) {
        if (next->operation == PACK)
            whole |= as_type(values[1 + i], part) << i * part.bits;
        else
            assign(thread, next->operands[i], as_type(values[count] >> i * part.bits, part));
    }
    if (next->operation == PACK)
        assign(thread, next->operands[0], whole);
}

static void call(execution *job, thread *thread, const instruction *next, size_t target) {
    bool is_active = thread->depth == CALL_DEPTH;
    for (size_t i = 0; i < thread->depth; i++)
        is_active |=
            job->routine->instructions[thread->returns[i] - 1].operands[0].number == target;
    if (is_active) {
        refuse(job, next, "a kernel's calls are shallow, and not recursive");
        return;
    }
    thread->returns[thread->depth++] = thread->next;
    thread->next = target;
}

static void execute(execution *job, block *block, thread *thread, const instruction *next) {
    uint64_t values[OPERANDS], result = 0;
    for (int i = 0; i < OPERANDS; i++)
        values[i] = value_of(thread, next->operands[i]);
    operation operation = next->operation == RET && !thread->depth ? EXIT : next->operation;
    if (operation == UNKNOWN) {
        refuse(job, next, "a kernel has only instructions that the double knows");
    } else if (operation < CVTA) {
        if (!compute(next, operation, values + 1, &result))
            refuse(job, next, "a kernel does not divide by zero");
        assign(thread, next->operands[0], result);
    } else if (operation == CVTA) {
        convert_address(job, thread, next, values[1]);
    } else if (operation == PACK || operation == UNPACK) {
        move_vector(thread, next, values);
    } else if (operation < COPY) {
        access_memory(job, block, thread, next, values);
    } else if (operation == COPY) {
        memmove(thread->memory + values[0], thread->memory + values[1], values[2]);
    } else if (operation == FENCE) {
        __atomic_thread_fence(__ATOMIC_SEQ_CST);
    } else if (operation == BRA) {
        thread->next = values[0];
    } else if (operation == CALL) {
        call(job, thread, next, values[0]);
    } else if (operation == RET) {
        thread->next = thread->returns[--thread->depth];
    } else {
        thread->exited = operation == EXIT;
        thread->barrier = operation == BAR ? next : NULL;
        block->waiting += operation == BAR;
        block->running--;
    }
}

static void run_thread(execution *job, block *block, thread *thread, uint64_t most) {
    thread->registers[TIMER] = job->time++;
    for (; most && !thread->exited && !thread->barrier && !job->failed; most--) {
        const instruction *next = &job->routine->instructions[thread->next++];
        if (++thread->age == ENDLESS && !getenv("CARPOOL_DOUBLE_PATIENT"))
            refuse(job, next, "a kernel ends");
        else if (value_of(thread, next->condition) & 1)
            execute(job, block, thread, next);
    }
}

static uint32_t barrier_number(const thread *thread) {
    return (uint32_t)value_of(thread, thread->barrier->operands[thread->barrier->count > 1]);
}

static bool can_meet(const thread *left, const thread *right) {
    const instruction *a = left->barrier, *b = right->barrier;
    return barrier_number(left) == barrier_number(right) && barrier_number(left) < 16 &&
           (a == b ||
            (!(a->modifiers & ALIGNED) && a->modifiers == b->modifiers && a->inner == b->inner));
}

/* Threads that have exited do not hold a barrier up. The manual does not say how they vote, which
 * matters only to ".and". */
static void release(execution *job, block *block) {
    thread *first = block->threads, *end = first + job->thread_count;
    while (first->exited)
        first++;
    const instruction *barrier = first->barrier;
    uint64_t votes = 0;
    for (const thread *each = first; each < end; each++) {
        if (!each->exited && !can_meet(first, each))
            refuse(job, each->barrier, "a block's threads reach the same barrier, or exit");
        votes += !each->exited && value_of(each, each->barrier->operands[2]) & 1;
    }
    if (barrier->inner == AND && block->waiting < job->thread_count)
        refuse(job, barrier, "no thread has exited before a vote of all");
    votes = barrier->inner == AND  ? votes == block->waiting
            : barrier->inner == OR ? votes > 0
                                   : votes;
    for (thread *each = first; each < end; each++) {
        if (!each->exited && barrier->modifiers & REDUCE)
            assign(each, each->barrier->operands[0], votes);
        each->barrier = NULL;
    }
    block->running = block->waiting;
    block->waiting = 0;
}

static void set_ids(uint64_t *registers, uint64_t number, const unsigned sizes[3]) {
    for (int i = 0; i < 3; number /= sizes[i++]) {
        registers[i] = number % sizes[i];
        registers[3 + i] = sizes[i];
    }
}

static void begin_block(execution *job, block *block) {
    const routine *routine = job->routine;
    size_t threads_size = job->thread_count * job->thread_size;
    size_t size = threads_size + round_up(routine->shared_size, 16) + job->shape.shared_bytes;
    if (!block->threads && !((block->threads = calloc(job->thread_count, sizeof(thread))) &&
                             (block->storage = malloc(size))))
        abort();
    memset(block->storage, (int)pick(job, 256), size);
    block->shared = block->storage + threads_size;
    for (size_t i = 0; i < job->thread_count; i++) {
        unsigned char *own = block->storage + i * job->thread_size;
        uint64_t *registers = (uint64_t *)(own + round_up(routine->private_size, 16));
        block->threads[i] = (thread){.registers = registers, .memory = own};
        memcpy(own, job->parameters, routine->parameter_size);
        registers[NOTHING] = 0;
        set_ids(registers + TID, i, job->shape.block);
        set_ids(registers + CTAID, job->next_block, job->shape.grid);
    }
    block->running = job->thread_count;
    job->next_block = (job->next_block + job->stride) % job->block_count;
    job->begun++;
}

/* Each thread gets a few instructions, some dozens, or all up to its next barrier. */
static void give_turn(execution *job, block *block) {
    static const uint64_t lengths[] = {8, 64, ENDLESS, ENDLESS};
    uint64_t longest = lengths[pick(job, COUNT_OF(lengths))], first = pick(job, job->thread_count);
    for (size_t i = 0; i < job->thread_count; i++)
        run_thread(job, block, &block->threads[(first + i) % job->thread_count],
                   longest == ENDLESS ? 4096 : 1 + pick(job, longest));
    if (!block->running && block->waiting && !job->failed)
        release(job, block);
}

static bool has_common_factor(uint64_t a, uint64_t b) {
    for (uint64_t rest = 0; b; a = b, b = rest)
        rest = a % b;
    return a > 1;
}

execution *execution_start(const routine *routine, geometry shape,
                           const char parameters[PARAMETER_BYTES]) {
    static uint64_t launches; /* under the card's lock */
    execution *job = malloc(sizeof *job);
    if (!job)
        abort();
    *job = (execution){.routine = routine, .shape = shape, .chance = ++launches};
    job->time = launches << 32;
    if (routine) {
        memcpy(job->parameters, parameters, PARAMETER_BYTES);
        job->block_count = (uint64_t)shape.grid[0] * shape.grid[1] * shape.grid[2];
        job->thread_count = (size_t)shape.block[0] * shape.block[1] * shape.block[2];
        job->thread_size =
            round_up(routine->private_size, 16) + round_up(8 * routine->register_count, 16);
    }
    if (!job->block_count || !job->thread_count) {
        job->block_count = 0;
        return job;
    }
    job->resident = 1 + pick(job, RESIDENT);
    job->next_block = pick(job, job->block_count);
    for (job->stride = 1 + pick(job, job->block_count);
         has_common_factor(job->stride, job->block_count);)
        job->stride++;
    return job;
}

static bool has_work(const execution *job) {
    bool found = job->begun < job->block_count;
    for (size_t i = 0; i < job->resident; i++)
        found |= job->blocks[i].running > 0;
    return found && !job->failed;
}

bool execution_step(card_stream *stream, void *context) {
    execution *job = context;
    job->stream = stream;
    for (uint64_t turns = 1 + pick(job, 24); turns && has_work(job); turns--) {
        block *block = &job->blocks[pick(job, job->resident)];
        if (!block->running && job->begun < job->block_count)
            begin_block(job, block);
        if (block->running)
            give_turn(job, block);
    }
    if (has_work(job))
        return true;
    for (size_t i = 0; i < job->resident; i++) {
        free(job->blocks[i].threads);
        free(job->blocks[i].storage);
    }
    free(job);
    return false;
}
