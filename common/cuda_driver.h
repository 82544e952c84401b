/* The CUDA driver API for the tests, the benchmark and the demo, which link no CUDA library.
 * After load_cuda_driver(), call it as cu.cuMemAlloc(&address, bytes). */
#ifndef O8_COMMON_CUDA_DRIVER_H
#define O8_COMMON_CUDA_DRIVER_H

#include "kernels/cuda/loader.h"

#ifdef __cplusplus
extern "C" {
#endif

/* From CUDA 12.8 on, cuda.h renames this to a symbol that earlier 12.x drivers lack. */
#ifdef cuEventElapsedTime
#undef cuEventElapsedTime
CUresult CUDAAPI cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end);
#endif

#define CUDA_DRIVER_FUNCTIONS(X)                                                                   \
    X(cuCtxGetCurrent)                                                                             \
    X(cuCtxGetDevice)                                                                              \
    X(cuCtxSetCurrent)                                                                             \
    X(cuCtxSynchronize)                                                                            \
    X(cuDeviceGet)                                                                                 \
    X(cuDeviceGetCount)                                                                            \
    X(cuDeviceGetName)                                                                             \
    X(cuDevicePrimaryCtxRetain)                                                                    \
    X(cuEventCreate)                                                                               \
    X(cuEventDestroy)                                                                              \
    X(cuEventElapsedTime)                                                                          \
    X(cuEventRecord)                                                                               \
    X(cuEventSynchronize)                                                                          \
    X(cuGetErrorString)                                                                            \
    X(cuInit)                                                                                      \
    X(cuMemAlloc)                                                                                  \
    X(cuMemFree)                                                                                   \
    X(cuMemcpyAsync)                                                                               \
    X(cuMemsetD8Async)                                                                             \
    X(cuStreamCreate)                                                                              \
    X(cuStreamDestroy)                                                                             \
    X(cuStreamSynchronize)

typedef struct cuda_driver {
    CUDA_DRIVER_FUNCTIONS(O8_CUDA_MEMBER)
} cuda_driver;

extern cuda_driver cu;

/* Opens and initializes the driver, once. Returns NULL, or why CUDA cannot be used. */
const char *load_cuda_driver(void);

/* Makes the device's primary context this thread's, as cudaSetDevice() does. */
CUresult use_cuda_device(int index);

const char *cuda_error_text(CUresult result);

#ifdef __cplusplus
}
#endif

#endif
