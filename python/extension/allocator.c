/* Allocators for PyTorch, which finds them in this library by name. It passes them no context, so
 * there is a fixed set of entry points, each bound to one slot. They run under PyTorch's own lock,
 * and never take the GIL. */
#include "extension.h"

#include "base/text.h"
#include "base/util.h"

#include <pthread.h>
#include <stdlib.h>

#define SLOTS 256
#define EXPORTED __attribute__((visibility("default")))

typedef struct slot {
    PyObject *owner; /* keeps the group and the strings in `options`, for ever */
    carpool_buffer_options options;
    int ordinal;
    char refusal[ERROR_CAPACITY];
} slot;

typedef struct allocation {
    uint64_t address; /* first, for compare_ids() */
    carpool_buffer *buffer;
} allocation;

static slot *slots[SLOTS]; /* each is set, under the GIL, before PyTorch hears of its entry point */
static int slots_used;
static void *allocations;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* for those, and the refusals */

static void *allocate(slot *slot, size_t size, int ordinal) {
    allocation *fresh = ordinal == slot->ordinal ? calloc(1, sizeof *fresh) : NULL;
    int status =
        fresh ? carpool_private_buffer_alloc(size, &slot->options, true, &fresh->buffer) : -1;
    void *address = status == 0 ? carpool_buffer_address(fresh->buffer) : NULL;
    pthread_mutex_lock(&lock);
    if (address) {
        fresh->address = (uintptr_t)address;
        address = tsearch(fresh, &allocations, compare_ids) ? address : NULL;
    } else {
        text_copy(slot->refusal, sizeof slot->refusal,
                  fresh ? carpool_error() : "the pool is for another device");
    }
    pthread_mutex_unlock(&lock);
    if (fresh && !address) {
        carpool_buffer_close(fresh->buffer);
        free(fresh);
    }
    return address;
}

EXPORTED void carpool_torch_free(void *address, size_t size, int ordinal, void *stream) {
    (void)size, (void)ordinal, (void)stream;
    uint64_t key = (uintptr_t)address;
    pthread_mutex_lock(&lock);
    allocation *found = tree_find(&allocations, &key, compare_ids);
    tdelete(&key, &allocations, compare_ids);
    pthread_mutex_unlock(&lock);
    if (found)
        carpool_buffer_close(found->buffer);
    free(found);
}

// clang-format off
// NOLINTBEGIN(bugprone-macro-parentheses): a definition
#define ENTRY(hex)                                                                                 \
    EXPORTED void *carpool_torch_alloc_##hex(size_t size, int ordinal, void *stream) {             \
        (void)stream;                                                                              \
        return allocate(slots[0x##hex], size, ordinal);                                            \
    }
// NOLINTEND(bugprone-macro-parentheses)
#define ROW(h) ENTRY(h##0) ENTRY(h##1) ENTRY(h##2) ENTRY(h##3) ENTRY(h##4) ENTRY(h##5) ENTRY(h##6) \
    ENTRY(h##7) ENTRY(h##8) ENTRY(h##9) ENTRY(h##a) ENTRY(h##b) ENTRY(h##c) ENTRY(h##d)            \
    ENTRY(h##e) ENTRY(h##f)
ROW(0) ROW(1) ROW(2) ROW(3) ROW(4) ROW(5) ROW(6) ROW(7)
ROW(8) ROW(9) ROW(a) ROW(b) ROW(c) ROW(d) ROW(e) ROW(f)

static PyObject *allocator_bind(MODULE, PyObject *arguments) {
    // clang-format on
    slot bound = {0};
    if (!PyArg_ParseTuple(arguments, "O&i", as_buffer_options, &bound.options, &bound.ordinal))
        return NULL;
    if (slots_used == SLOTS)
        return PyErr_Format(PyExc_ValueError, "a process can have %d different memory pools",
                            SLOTS);
    slots[slots_used] = malloc(sizeof bound);
    if (!slots[slots_used])
        return PyErr_NoMemory();
    bound.owner = Py_NewRef(arguments);
    *slots[slots_used] = bound;
    return PyLong_FromLong(slots_used++);
}

/* PyTorch frees none of a pool's memory while the pool is open. */
static PyObject *allocator_note_use(MODULE, PyObject *arguments) {
    uint64_t address = 0;
    int is_used = 0;
    if (!PyArg_ParseTuple(arguments, "Kp", &address, &is_used))
        return NULL;
    pthread_mutex_lock(&lock);
    const allocation *found = tree_find(&allocations, &address, compare_ids);
    carpool_buffer *buffer = found ? found->buffer : NULL;
    pthread_mutex_unlock(&lock);
    blocking call;
    return none_or_raise(
        buffer ? WITHOUT_GIL(&call, carpool_private_buffer_note_use(buffer, is_used)) : 0);
}

static PyObject *allocator_refusal(MODULE, PyObject *number) {
    long index = PyLong_AsLong(number);
    if (index < 0 || index >= slots_used)
        return PyErr_Format(PyExc_ValueError, "there is no such allocator");
    char text[ERROR_CAPACITY];
    pthread_mutex_lock(&lock);
    text_copy(text, sizeof text, slots[index]->refusal);
    pthread_mutex_unlock(&lock);
    return PyUnicode_DecodeFSDefault(text);
}

PyMethodDef allocator_methods[] = {{"allocator_bind", allocator_bind, METH_VARARGS, NULL},
                                   {"allocator_refusal", allocator_refusal, METH_O, NULL},
                                   {"allocator_note_use", allocator_note_use, METH_VARARGS, NULL},
                                   {0}};
