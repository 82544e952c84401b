// A grid runs one warp at a time, which is sound for kernels without shared memory or barriers.
#include <launch.cuh>

#include "allocations.hpp"
#include "device.hpp"
#include "streams.hpp"
#include "warp.hpp"

#include <algorithm>
#include <cfenv>
#include <climits>
#include <numeric>
#include <random>
#include <vector>

namespace emulation {
namespace {

constexpr unsigned max_blocks = INT_MAX;
constexpr unsigned max_threads = 1024;
constexpr size_t max_argument_bytes = 32764;

void run_grid(const std::function<void()> &body, unsigned blocks, unsigned threads) {
    // Differs from launch to launch, but not from run to run.
    static thread_local std::minstd_rand random;
    const unsigned warps_per_block = (threads + warp_size - 1) / warp_size;
    std::vector<size_t> warps(size_t{blocks} * warps_per_block);
    std::iota(warps.begin(), warps.end(), 0);
    std::shuffle(warps.begin(), warps.end(), random);

    // The host's rounding and flushing modes do not reach a GPU, and its flags do not come back.
    std::fenv_t host_environment;
    std::fegetenv(&host_environment);
    std::fesetenv(FE_DFL_ENV);
    gridDim = {blocks, 1, 1};
    blockDim = {threads, 1, 1};
    for (const size_t warp : warps) {
        blockIdx.x = static_cast<unsigned>(warp / warps_per_block);
        run_warp(body, warp % warps_per_block * warp_size, random());
    }
    std::fesetenv(&host_environment);
}

} // namespace

cudaError_t launch(std::function<void()> body, unsigned blocks, unsigned threads,
                   size_t argument_bytes, cudaStream_t stream) {
    if (blocks == 0 || blocks > max_blocks || threads == 0 || threads > max_threads)
        return fail(cudaErrorInvalidConfiguration);
    if (argument_bytes > max_argument_bytes) return fail(cudaErrorInvalidValue);
    const int device = current_device();
    if (device_of(stream) != device) return fail(cudaErrorInvalidResourceHandle);
    const cudaError_t error = submit(stream, [body = std::move(body), blocks, threads, device] {
        const Access access = Access::to_device(device);
        run_grid(body, blocks, threads);
    });
    if (error == cudaSuccess) counters.launches++;
    return error;
}

} // namespace emulation
