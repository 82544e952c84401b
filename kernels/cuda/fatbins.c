#include "kernels/cuda/fatbins.h"

#include <pthread.h>
#include <stdatomic.h>

/* In order of first use. They stay loaded, since a graph may hold their kernels. */
static struct {
    const unsigned char *fatbin;
    CUlibrary library;
} loaded[O8_CUDA_FATBIN_COUNT];
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

static CUresult find_library(const unsigned char *fatbin, CUlibrary *library) {
    CUresult result = CUDA_SUCCESS;
    (void)pthread_mutex_lock(&loading);
    int i = 0;
    while (loaded[i].fatbin && loaded[i].fatbin != fatbin) i++;
    if (!loaded[i].fatbin)
        result = o8_cu.cuLibraryLoadData(&loaded[i].library, fatbin, NULL, NULL, 0, NULL, NULL, 0);
    if (result == CUDA_SUCCESS) loaded[i].fatbin = fatbin;
    *library = loaded[i].library;
    (void)pthread_mutex_unlock(&loading);
    return result;
}

static CUresult find_function(o8_cuda_kernel *kernel, CUfunction *function) {
    CUkernel handle = kernel->handle;
    if (!handle) {
        CUlibrary library = NULL;
        O8_CUDA_TRY(find_library(kernel->fatbin, &library));
        O8_CUDA_TRY(o8_cu.cuLibraryGetKernel(&handle, library, kernel->name));
        kernel->handle = handle;
    }
    return o8_cu.cuKernelGetFunction(function, handle);
}

/* The first step may be captured, or run beside another thread's capture. Loading is nothing that
 * a replay must repeat, so the capture is told to let it pass. */
CUresult o8_cuda_find_function(o8_cuda_kernel *kernel, CUfunction *function) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    O8_CUDA_TRY(o8_cu.cuThreadExchangeStreamCaptureMode(&mode));
    CUresult result = find_function(kernel, function);
    (void)o8_cu.cuThreadExchangeStreamCaptureMode(&mode);
    return result;
}

/* A bare CUkernel would follow a stream of the wrong device there, and fault. */
CUresult o8_cuda_launch(o8_cuda_kernel *kernel, o8_cuda_grid grid, CUstream stream,
                        const void *argument) {
    if (grid.blocks == 0) return CUDA_SUCCESS;
    CUfunction function = NULL;
    O8_CUDA_TRY(o8_cuda_find_function(kernel, &function));
    void *arguments[] = {(void *)argument};
    return o8_cu.cuLaunchKernel(function, grid.blocks, 1, 1, grid.threads, 1, 1, 0, stream,
                                arguments, NULL);
}

CUresult o8_cuda_find_variable(const unsigned char *fatbin, const char *name, void **address) {
    CUlibrary library = NULL;
    CUdeviceptr found = 0;
    size_t bytes = 0;
    O8_CUDA_TRY(find_library(fatbin, &library));
    O8_CUDA_TRY(o8_cu.cuLibraryGetGlobal(&found, &bytes, library, name));
    *address = o8_cuda_pointer(found);
    return CUDA_SUCCESS;
}
