// Stands in for kernels/cuda/device/launch.cuh.
#ifndef O8_EMULATION_LAUNCH_CUH
#define O8_EMULATION_LAUNCH_CUH

#include <cuda_runtime.h>

#include <functional>
#include <type_traits>

namespace emulation {
// Queues a grid in which every CUDA thread calls `body`.
cudaError_t launch(std::function<void()> body, unsigned blocks, unsigned threads,
                   size_t argument_bytes, cudaStream_t stream);
} // namespace emulation

template <class Argument>
cudaError_t o8_launch(void (*kernel)(Argument), unsigned blocks, unsigned threads,
                      cudaStream_t stream, const Argument &argument) {
    static_assert(std::is_trivially_copyable_v<Argument>, "CUDA copies an argument byte by byte");
    const size_t bytes = sizeof argument; // NOLINT(bugprone-sizeof-expression): may be a pointer
    return emulation::launch([kernel, argument] { kernel(argument); }, blocks, threads, bytes,
                             stream);
}

#endif
