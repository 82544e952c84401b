/* Opens NVIDIA's driver at run time, so that nothing links against CUDA and all starts without it.
 * Its user lists the functions that it needs, as rows X(cuInit) X(cuMemAlloc) and so on. */
#ifndef O8_CUDA_LOADER_H
#define O8_CUDA_LOADER_H

#include "kernels/cuda/inventory.h"
#include "system/system.h"

#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

/* cuda.h renames many functions, such as cuMemAlloc to cuMemAlloc_v2. The member, its type and the
 * symbol that fills it all follow that. A name that was added after O8_OLDEST_DRIVER would shut out
 * drivers that can run the kernels, so look a new row up in cudaTypedefs.h. */
#define O8_CUDA_MEMBER(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */
#define O8_CUDA_QUOTE(name) #name
#define O8_CUDA_SYMBOL(table, name)                                                                \
    { O8_CUDA_QUOTE(name), (void **)&(table).name }

typedef struct o8_cuda_symbol {
    const char *name;
    void **address;
} o8_cuda_symbol;

/* Kernels run on any driver of their compiler's major version. Arguments over 4 KB need 12.1. */
enum { O8_OLDEST_DRIVER = CUDA_VERSION < 13000 ? 12010 : CUDA_VERSION / 1000 * 1000 };

typedef struct o8_cuda_failure {
    char text[512]; /* empty if there was none */
} o8_cuda_failure;

#define O8_CUDA_EXPLAIN(failure, ...)                                                              \
    ((void)snprintf((failure)->text, sizeof(failure)->text, __VA_ARGS__), false)

/* Fills in the driver's version and the symbols' addresses. */
static inline bool o8_cuda_load(const o8_cuda_symbol *symbols, size_t count, int *version,
                                o8_cuda_failure *failure) {
    char reason[256];
    void *driver = o8_open_driver(reason, sizeof reason);
    if (!driver)
        return O8_CUDA_EXPLAIN(
            failure, "no NVIDIA driver was found (%s). GPUs need one for CUDA %d.%d or later",
            reason, O8_CUDA_MAJOR_AND_MINOR(O8_OLDEST_DRIVER));

    __typeof__(cuDriverGetVersion) *get_version = NULL;
    *(void **)&get_version = o8_find_symbol(driver, "cuDriverGetVersion");
    if (!get_version || get_version(version) != CUDA_SUCCESS)
        return O8_CUDA_EXPLAIN(failure, "the NVIDIA driver that was found does not work");
    if (*version < O8_OLDEST_DRIVER)
        return O8_CUDA_EXPLAIN(
            failure,
            "the NVIDIA driver is too old: it is for CUDA %d.%d, and this build needs %d.%d. "
            "Update the driver%s",
            O8_CUDA_MAJOR_AND_MINOR(*version), O8_CUDA_MAJOR_AND_MINOR(O8_OLDEST_DRIVER),
            *version < 12010
                ? ""
                : ", or use one of optim8's wheels, or build it with the nvcc of that CUDA");

    for (size_t i = 0; i < count; i++)
        if (!(*symbols[i].address = o8_find_symbol(driver, symbols[i].name)))
            return O8_CUDA_EXPLAIN(failure, "the NVIDIA driver has no %s", symbols[i].name);
    return true;
}

static inline const char *o8_cuda_describe(__typeof__(cuGetErrorString) *get_string,
                                           CUresult result) {
    const char *text = NULL;
    return get_string(result, &text) == CUDA_SUCCESS ? text
                                                     : "an error that the driver cannot name";
}

static inline CUdeviceptr o8_cuda_address(const void *pointer) { return (uintptr_t)pointer; }

static inline void *o8_cuda_pointer(CUdeviceptr address) {
    return (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
}

#endif
