#include "kernels/cuda/driver.h"
#include "kernels/cuda/fatbins.h"

#include <pthread.h>
#include <stdatomic.h>

enum { MOST_DEVICES = 256 };

o8_cuda_functions o8_cu;
static o8_cuda_failure driver_failure;

static struct {
    _Atomic(CUcontext) primary;
    atomic_bool runs_kernels;
} devices[MOST_DEVICES];

const char *o8_cuda_error_text(CUresult result) {
    /* cuInit() has succeeded, so it was in another process. */
    if (result == CUDA_ERROR_NOT_INITIALIZED)
        return "the process was forked after it had begun to use CUDA";
    return o8_cuda_describe(o8_cu.cuGetErrorString, result);
}

static void open_driver(void) {
#define SYMBOL(name) O8_CUDA_SYMBOL(o8_cu, name),
    const o8_cuda_symbol symbols[] = {O8_CUDA_FUNCTIONS(SYMBOL)};
    if (!o8_cuda_load(symbols, sizeof symbols / sizeof *symbols, &driver_failure)) return;
    CUresult result = o8_cu.cuInit(0);
    if (result != CUDA_SUCCESS)
        (void)O8_CUDA_EXPLAIN(&driver_failure, "the NVIDIA driver did not start: %s",
                              o8_cuda_describe(o8_cu.cuGetErrorString, result));
}

/* As in the CUDA runtime, the reference is never released, and retaining again revives a context
 * that cudaDeviceReset() has ended. */
static CUresult hold_primary_context(int index, CUdevice device, CUcontext *primary) {
    unsigned flags = 0;
    int active = 0;
    O8_CUDA_TRY(o8_cu.cuDevicePrimaryCtxGetState(device, &flags, &active));
    *primary = devices[index].primary;
    if (active && *primary) return CUDA_SUCCESS;
    O8_CUDA_TRY(o8_cu.cuDevicePrimaryCtxRetain(primary, device));
    devices[index].primary = *primary;
    return CUDA_SUCCESS;
}

/* A context that the caller made for the device serves too, since its streams belong to that. */
static CUresult enter_context(int index, CUdevice device, bool *pushed) {
    CUcontext primary = NULL, current = NULL;
    CUdevice current_device = 0;
    O8_CUDA_TRY(hold_primary_context(index, device, &primary));
    O8_CUDA_TRY(o8_cu.cuCtxGetCurrent(&current));
    if (current == primary || (current && o8_cu.cuCtxGetDevice(&current_device) == CUDA_SUCCESS &&
                               current_device == device))
        return CUDA_SUCCESS;
    O8_CUDA_TRY(o8_cu.cuCtxPushCurrent(primary));
    *pushed = true;
    return CUDA_SUCCESS;
}

/* All files are compiled alike, so one small kernel answers for the rest. */
static const char *check_kernels(CUdevice device) {
    static o8_cuda_kernel sample = O8_CUDA_KERNEL(upload, o8_upload_small);
    CUfunction function = NULL;
    CUresult result = o8_cuda_find_function(&sample, &function);
    if (result == CUDA_SUCCESS) return NULL;

    static _Thread_local o8_cuda_failure failure;
    int major = 0, minor = 0;
    (void)o8_cu.cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    (void)o8_cu.cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    (void)O8_CUDA_EXPLAIN(&failure,
                          "%s (the GPU is sm_%d%d, and optim8 was built with "
                          "CMAKE_CUDA_ARCHITECTURES=%s)",
                          o8_cuda_error_text(result), major, minor, O8_CUDA_ARCHITECTURES);
    return failure.text;
}

const char *o8_cuda_enter(int index, bool *pushed_context) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, open_driver);
    if (driver_failure.text[0]) return driver_failure.text;

    CUdevice device = 0;
    *pushed_context = false;
    CUresult result =
        index < MOST_DEVICES ? o8_cu.cuDeviceGet(&device, index) : CUDA_ERROR_INVALID_DEVICE;
    if (result == CUDA_SUCCESS) result = enter_context(index, device, pushed_context);
    if (result != CUDA_SUCCESS) return o8_cuda_error_text(result);

    if (devices[index].runs_kernels) return NULL;
    const char *failure = check_kernels(device);
    if (failure)
        o8_cuda_leave(*pushed_context);
    else
        devices[index].runs_kernels = true;
    return failure;
}

void o8_cuda_leave(bool pushed_context) {
    CUcontext popped = NULL;
    if (pushed_context) (void)o8_cu.cuCtxPopCurrent(&popped);
}
