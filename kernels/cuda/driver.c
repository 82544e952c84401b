#include "kernels/cuda/driver.h"
#include "kernels/cuda/fatbins.h"

#include <pthread.h>
#include <stdatomic.h>

enum { MOST_DEVICES = 256, OLDEST_ARCHITECTURE = 75 };

o8_cuda_functions o8_cu;
static o8_cuda_failure driver_failure;
static int driver_version;
static bool sees_no_device;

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
    if (!o8_cuda_load(symbols, sizeof symbols / sizeof *symbols, &driver_version, &driver_failure))
        return;
    CUresult result = o8_cu.cuInit(0);
    sees_no_device = result == CUDA_ERROR_NO_DEVICE;
    if (result != CUDA_SUCCESS)
        (void)O8_CUDA_EXPLAIN(&driver_failure, "the NVIDIA driver did not start: %s",
                              o8_cuda_describe(o8_cu.cuGetErrorString, result));
}

static const char *start_driver(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, open_driver);
    return driver_failure.text[0] ? driver_failure.text : NULL;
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

static int architecture_of(CUdevice device) {
    int major = 0, minor = 0;
    (void)o8_cu.cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    (void)o8_cu.cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    return 10 * major + minor;
}

static const char *explain_missing_kernel(CUresult result, int architecture) {
    char remedy[128];
    if (architecture < OLDEST_ARCHITECTURE)
        (void)snprintf(remedy, sizeof remedy, "Use a GPU from Turing (sm_%d) on, or the CPU",
                       OLDEST_ARCHITECTURE);
    else if (result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION)
        (void)snprintf(remedy, sizeof remedy,
                       "Update the driver to one for CUDA %d.%d, or build optim8 with CUDAARCHS=%d",
                       O8_CUDA_MAJOR_AND_MINOR(CUDA_VERSION), architecture);
    else
        (void)snprintf(remedy, sizeof remedy, "Build optim8 again with CUDAARCHS=%d", architecture);

    static _Thread_local o8_cuda_failure failure;
    (void)O8_CUDA_EXPLAIN(&failure, "%s (the GPU is sm_%d, and optim8 was built for %s). %s",
                          o8_cuda_error_text(result), architecture, O8_CUDA_ARCHITECTURES, remedy);
    return failure.text;
}

/* All files are compiled alike, so one small kernel answers for the rest. */
static const char *check_kernels(CUdevice device) {
    static o8_cuda_kernel sample = O8_CUDA_KERNEL(upload, o8_upload_small);
    CUfunction function = NULL;
    CUresult result = o8_cuda_find_function(&sample, &function);
    switch (result) {
    case CUDA_SUCCESS: return NULL;
    case CUDA_ERROR_INVALID_IMAGE:
    case CUDA_ERROR_INVALID_PTX:
    case CUDA_ERROR_JIT_COMPILATION_DISABLED:
    case CUDA_ERROR_JIT_COMPILER_NOT_FOUND:
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
    case CUDA_ERROR_NOT_FOUND:
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
        return explain_missing_kernel(result, architecture_of(device));
    default: return o8_cuda_error_text(result);
    }
}

const char *o8_cuda_enter(int index, bool *pushed_context) {
    if (start_driver()) return driver_failure.text;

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

o8_cuda_inventory o8_cuda_take_inventory(void) {
    const char *failure = start_driver();
    int count = 0;
    CUresult result = failure ? CUDA_SUCCESS : o8_cu.cuDeviceGetCount(&count);
    if (result != CUDA_SUCCESS) failure = o8_cuda_error_text(result);
    return (o8_cuda_inventory){.architectures = O8_CUDA_ARCHITECTURES,
                               .compiler_version = CUDA_VERSION,
                               .oldest_driver = O8_OLDEST_DRIVER,
                               .driver_version = driver_version,
                               .device_count = count,
                               .failure = sees_no_device ? NULL : failure};
}

void o8_cuda_name_device(int index, char *name, size_t size) {
    CUdevice device = 0;
    char model[128] = "";
    (void)o8_cu.cuDeviceGet(&device, index);
    (void)o8_cu.cuDeviceGetName(model, sizeof model, device);
    (void)snprintf(name, size, "%s, sm_%d", model, architecture_of(device));
}
