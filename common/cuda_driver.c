#include "common/cuda_driver.h"

#include <pthread.h>

cuda_driver cu;
static o8_cuda_failure failure;

static void load(void) {
#define SYMBOL(name) O8_CUDA_SYMBOL(cu, name),
    const o8_cuda_symbol symbols[] = {CUDA_DRIVER_FUNCTIONS(SYMBOL)};
    int version = 0;
    if (!o8_cuda_load(symbols, sizeof symbols / sizeof *symbols, &version, &failure)) return;
    CUresult result = cu.cuInit(0);
    if (result != CUDA_SUCCESS) (void)O8_CUDA_EXPLAIN(&failure, "%s", cuda_error_text(result));
}

const char *load_cuda_driver(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, load);
    return failure.text[0] ? failure.text : NULL;
}

CUresult use_cuda_device(int index) {
    CUdevice device = 0;
    CUcontext context = NULL;
    CUresult result = cu.cuDeviceGet(&device, index);
    if (result == CUDA_SUCCESS) result = cu.cuDevicePrimaryCtxRetain(&context, device);
    return result == CUDA_SUCCESS ? cu.cuCtxSetCurrent(context) : result;
}

const char *cuda_error_text(CUresult result) {
    return o8_cuda_describe(cu.cuGetErrorString, result);
}
