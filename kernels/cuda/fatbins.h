/* The embedded kernels. Each .cu file is a fatbin, which is loaded when it is first needed. */
#ifndef O8_CUDA_FATBINS_H
#define O8_CUDA_FATBINS_H

#include "kernels/cuda/driver.h"

#include "o8_cuda_fatbins.h"

/* Keep one in a static variable. Its handle serves all contexts, and outlives a device's reset. */
typedef struct o8_cuda_kernel {
    const unsigned char *fatbin;
    const char *name;
    _Atomic(CUkernel) handle;
} o8_cuda_kernel;

/* The kernel `name` of kernels/cuda/`file`.cu. */
#define O8_CUDA_KERNEL(file, name)                                                                 \
    { o8_fatbin_##file, #name, NULL }

typedef struct o8_cuda_grid {
    unsigned blocks, threads;
} o8_cuda_grid;

/* The kernel has one parameter, which is copied from `argument` before this returns. */
CUresult o8_cuda_launch(o8_cuda_kernel *kernel, o8_cuda_grid grid, CUstream stream,
                        const void *argument);

/* The kernel in the current context, into which it is loaded if need be. */
CUresult o8_cuda_find_function(o8_cuda_kernel *kernel, CUfunction *function);

/* The current context's copy of a __device__ variable. */
CUresult o8_cuda_find_variable(const unsigned char *fatbin, const char *name, void **address);

#endif
