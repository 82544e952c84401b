// The only kernel launch. The host emulation has its own file of this name.
#ifndef O8_CUDA_LAUNCH_CUH
#define O8_CUDA_LAUNCH_CUH

#include <cuda_runtime.h>

// Unlike <<<>>> with cudaGetLastError(), this cannot report an error that the caller left behind.
template <class Argument>
cudaError_t o8_launch(void (*kernel)(Argument), unsigned blocks, unsigned threads,
                      cudaStream_t stream, const Argument &argument) {
    void *arguments[] = {const_cast<Argument *>(&argument)};
    return cudaLaunchKernel(kernel, dim3(blocks), dim3(threads), arguments, 0, stream);
}

#endif
