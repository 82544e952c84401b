/* Reads what _footprint.py compares, with the GIL held. A parameter has eight tensors or so, and
 * after a backward pass none is in the cache, so the time goes into waiting for memory. */

#include <optim8/optim8.h>

#include "python/native/foreign.h"

/* One tensor. A parameter has its weight's, its gradient's, and then those of its state. */
typedef struct o8_slot {
    PyObject *key;    /* in the state; NULL for a weight or a gradient */
    PyObject *unwrap; /* the attribute that holds this rank's part, or NULL */
    bool is_wrapper;  /* it has no memory, and is stepped through a copy */
    /* As they were when the parameter was bound, and found to have its memory. */
    const void *address;
    PyObject *storage_ref; /* a weak reference, or NULL if the slot before has the same storage */
    ssize_t storage_bytes;
    /* Where the Python objects and PyTorch's structs behind them were when the parameter was
     * bound. They may dangle by now, and are only prefetched. */
    const char *object, *impl, *storage_object, *storage;
} o8_slot;

typedef struct o8_footprint {
    const dl_exchange_api *dlpack;
    PyObject *untyped_storage, *nbytes, *storage_offset; /* those methods' names */
    const PyObject *none;
    const o8_slot *slots;
    size_t slot_count;
    int64_t *words; /* receives all that must stay the same */
    size_t word_count;
    bool weight_moved; /* receives whether any is not where it was bound */
} o8_footprint;

typedef struct reader {
    const o8_footprint *footprint;
    const o8_slot *slot, *slots_end;
    int64_t *word, *words_end;
} reader;

enum { SLOTS_AHEAD = 6, STATES_AHEAD = 4, LINE = 64, IMPL_LINES = 4, STORAGE_LINES = 2 };

/* gcc drops a call of a function that only prefetches, unless it has inlined it. */
__attribute__((always_inline)) static inline void prefetch(const o8_slot *slot) {
    __builtin_prefetch(slot->object);
    __builtin_prefetch(slot->storage_ref);
    __builtin_prefetch(slot->storage_object);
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

/* In elements, from the first to the last. */
static int64_t extent_of(const dl_tensor *view) {
    int64_t extent = 1;
    for (int dim = 0; dim < view->ndim; dim++) {
        if (!view->shape[dim]) return 0;
        extent += (view->shape[dim] - 1) * view->strides[dim];
    }
    return extent;
}

/* What the method returns, or -1 with an exception set. */
static ssize_t size_from(PyObject *object, PyObject *method) {
    PyObject *number = object ? PyObject_CallMethodObjArgs(object, method, NULL) : NULL;
    ssize_t size = number ? PyLong_AsSsize_t(number) : -1;
    Py_DecRef(number);
    return size;
}

/* A storage can be freed or shrunk under its tensors. Without memory, a tensor's address is its
 * bare offset. */
static bool has_memory(const o8_footprint *footprint, PyObject *tensor, const dl_tensor *view) {
    int64_t extent = extent_of(view);
    if (!extent) return true;
    int64_t itemsize = view->bits / 8;
    int64_t offset = size_from(tensor, footprint->storage_offset);
    if (offset < 0 || (intptr_t)view->data == offset * itemsize) return false;
    PyObject *storage = PyObject_CallMethodObjArgs(tensor, footprint->untyped_storage, NULL);
    int64_t bytes = size_from(storage, footprint->nbytes);
    Py_DecRef(storage);
    return (offset + extent) * itemsize <= bytes;
}

/* Much quicker than has_memory(). */
static bool is_as_bound(const o8_footprint *footprint, const o8_slot *slot, const void *address) {
    if (address != slot->address) return false;
    if (!slot->storage_ref) return true;
    PyObject *storage = PyObject_CallObject(slot->storage_ref, NULL);
    bool is_same =
        storage && storage != footprint->none && PyObject_Size(storage) == slot->storage_bytes;
    Py_DecRef(storage);
    return is_same;
}

/* With `follower`, the address may change, and goes there. Otherwise it is one of the words. */
static bool read_part(reader *r, const o8_slot *slot, PyObject *tensor, void **follower) {
    dl_tensor view;
    if (r->footprint->dlpack->view(tensor, &view) || !put_layout(r, &view)) return false;
    if (slot->is_wrapper) return true;
    char *address = view.byte_offset ? (char *)view.data + view.byte_offset : view.data;
    if (!is_as_bound(r->footprint, slot, address) && !has_memory(r->footprint, tensor, &view))
        return false;
    if (!follower) return put(r, (intptr_t)address);
    *follower = address;
    return true;
}

static bool read_tensor(reader *r, PyObject *tensor, void **follower) {
    if (!tensor) return false; /* its lookup failed */
    const o8_slot *slot = r->slot++;
    if (r->slots_end - slot > SLOTS_AHEAD) prefetch(slot + SLOTS_AHEAD);
    if (!slot->unwrap) return read_part(r, slot, tensor, follower);
    PyObject *part = PyObject_GetAttr(tensor, slot->unwrap);
    bool is_read = part && read_part(r, slot, part, follower);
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
 * tensors at the weights and gradients. False if a tensor lacks memory, if the words are too
 * many or too few, or if a Python exception was set. */
O8_API bool o8_python_read_footprint(o8_footprint *footprint, PyObject *weights, PyObject *grads,
                                     PyObject *states, o8_tensor *tensors) {
    reader r = {footprint, footprint->slots, footprint->slots + footprint->slot_count,
                footprint->words, footprint->words + footprint->word_count};
    ssize_t count = PyObject_Size(states);
    footprint->weight_moved = false;
    for (ssize_t i = 0; r.slot < r.slots_end; i++) {
        if (i + STATES_AHEAD < count) __builtin_prefetch(PyList_GetItem(states, i + STATES_AHEAD));
        const o8_slot *weight = r.slot;
        if (!read_tensor(&r, PyList_GetItem(weights, i), &tensors[i].weight) ||
            !read_tensor(&r, PyList_GetItem(grads, i), &tensors[i].grad) ||
            !read_state(&r, PyList_GetItem(states, i)))
            return false;
        if (!weight->is_wrapper && tensors[i].weight != weight->address)
            footprint->weight_moved = true;
    }
    return r.word == r.words_end;
}
