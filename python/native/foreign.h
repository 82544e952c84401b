/* The little that is needed of Python's stable ABI and of DLPack 1.x, so that the build needs the
 * headers of neither. The interpreter that loads the library supplies the functions. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

typedef struct PyObject PyObject;

PyObject *PyList_GetItem(PyObject *list, ssize_t index);
PyObject *PyObject_GetItem(PyObject *object, PyObject *key);
PyObject *PyObject_GetAttr(PyObject *object, PyObject *name);
PyObject *PyObject_CallMethodObjArgs(PyObject *object, PyObject *name, ...);
PyObject *PyObject_CallObject(PyObject *callable, PyObject *arguments);
ssize_t PyObject_Size(PyObject *object);
ssize_t PyLong_AsSsize_t(PyObject *number);
void Py_DecRef(PyObject *object);

typedef struct dl_tensor {
    void *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t type_code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor;

typedef struct dl_exchange_api {
    uint32_t major, minor;
    void *previous_api, *allocate, *to_managed, *from_managed;
    /* The view borrows from the object. Not 0 if a Python exception was set. */
    int (*view)(PyObject *object, dl_tensor *out);
} dl_exchange_api;
