/* Reads what _footprint.py compares, with the GIL held. A parameter has eight tensors or so, and
 * after a backward pass none is in the cache, so the time goes into waiting for memory. */

#include <optim8/optim8.h>

#include "python/native/foreign.h"

/* One tensor. A parameter has its weight's, its gradient's, and then those of its state. */
typedef struct o8_slot {
    PyObject *key;    /* in the state; NULL for a weight or a gradient */
    PyObject *unwrap; /* the attribute that holds this rank's part, or NULL */
    /* Where the Python object and PyTorch's two structs behind it were when the parameter was
     * bound. They may dangle by now, and are only prefetched. */
    const char *object, *impl, *storage;
} o8_slot;

typedef struct o8_footprint {
    const dl_exchange_api *dlpack;
    PyObject *storage_offset; /* that method's name */
    const o8_slot *slots;
    size_t slot_count;
    int64_t *words; /* receives all that must stay the same */
    size_t word_count;
} o8_footprint;

typedef struct reader {
    const o8_footprint *footprint;
    const o8_slot *slot, *slots_end;
    int64_t *word, *words_end;
} reader;

enum { SLOTS_AHEAD = 6, STATES_AHEAD = 4, LINE = 64, IMPL_LINES = 4, STORAGE_LINES = 2 };

static void prefetch(const o8_slot *slot) {
    __builtin_prefetch(slot->object);
    for (int i = 0; i < IMPL_LINES; i++) __builtin_prefetch(slot->impl + i * LINE);
    for (int i = 0; i < STORAGE_LINES; i++) __builtin_prefetch(slot->storage + i * LINE);
}

static bool put(reader *r, int64_t word) {
    if (r->word == r->words_end) return false;
    *r->word++ = word;
    return true;
}

static bool put_layout(reader *r, const dl_tensor *view) {
    bool fits = put(r, (int64_t)view->device_id * 65536 + view->device_type) &&
                put(r, (int64_t)view->ndim * 65536 + view->type_code * 256 + view->bits);
    for (int dim = 0; fits && dim < view->ndim; dim++)
        fits = put(r, view->shape[dim]) && put(r, view->strides[dim]);
    return fits;
}

static bool is_empty(const dl_tensor *view) {
    for (int dim = 0; dim < view->ndim; dim++)
        if (!view->shape[dim]) return true;
    return false;
}

/* Once its storage is freed, a tensor's address is its bare offset, which is under 1 TB. */
static bool has_memory(const reader *r, PyObject *tensor, const dl_tensor *view) {
    uintptr_t address = (uintptr_t)view->data, itemsize = view->bits / 8;
    if (address >> 40 || is_empty(view)) return true;
    PyObject *number = PyObject_CallMethodObjArgs(tensor, r->footprint->storage_offset, NULL);
    if (!number) return false;
    ssize_t offset = PyLong_AsSsize_t(number);
    Py_DecRef(number);
    return offset >= 0 && address != (uintptr_t)offset * itemsize;
}

/* With `follower`, the address may change: it goes there, in place of the last one that was found
 * good. Otherwise it is one of the words. */
static bool read_part(reader *r, PyObject *tensor, void **follower) {
    dl_tensor view;
    if (r->footprint->dlpack->view(tensor, &view) || !put_layout(r, &view)) return false;
    char *address = view.byte_offset ? (char *)view.data + view.byte_offset : view.data;
    if (!follower) return put(r, (intptr_t)address);
    if (!(address && address == *follower) && !has_memory(r, tensor, &view)) return false;
    *follower = address;
    return true;
}

static bool read_tensor(reader *r, PyObject *tensor, void **follower) {
    if (!tensor) return false; /* its lookup failed */
    const o8_slot *slot = r->slot++;
    if (r->slots_end - slot > SLOTS_AHEAD) prefetch(slot + SLOTS_AHEAD);
    if (!slot->unwrap) return read_part(r, tensor, follower);
    PyObject *part = PyObject_GetAttr(tensor, slot->unwrap);
    bool is_read = part && read_part(r, part, follower);
    Py_DecRef(part);
    return is_read;
}

static bool read_state(reader *r, PyObject *state) {
    ssize_t size = state ? PyObject_Size(state) : -1;
    bool is_read = size >= 0 && put(r, size);
    while (is_read && r->slot < r->slots_end && r->slot->key) {
        PyObject *tensor = PyObject_GetItem(state, r->slot->key);
        is_read = read_tensor(r, tensor, NULL);
        Py_DecRef(tensor);
    }
    return is_read;
}

/* The three lists and `tensors` have an entry for each parameter. Fills the words, and points the
 * tensors at the weights and gradients. False if one of those has no memory, if the words are too
 * many or too few, or if a Python exception was set. */
O8_API bool o8_python_read_footprint(const o8_footprint *footprint, PyObject *weights,
                                     PyObject *grads, PyObject *states, o8_tensor *tensors) {
    reader r = {footprint, footprint->slots, footprint->slots + footprint->slot_count,
                footprint->words, footprint->words + footprint->word_count};
    ssize_t count = PyObject_Size(states);
    for (ssize_t i = 0; r.slot < r.slots_end; i++) {
        if (i + STATES_AHEAD < count) __builtin_prefetch(PyList_GetItem(states, i + STATES_AHEAD));
        if (!read_tensor(&r, PyList_GetItem(weights, i), &tensors[i].weight) ||
            !read_tensor(&r, PyList_GetItem(grads, i), &tensors[i].grad) ||
            !read_state(&r, PyList_GetItem(states, i)))
            return false;
    }
    return r.word == r.words_end;
}
