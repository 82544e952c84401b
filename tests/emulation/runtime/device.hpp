// What belongs to a host thread or to the whole process: current device, last error, counters.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>

namespace emulation {

constexpr int device_count = 2;

int current_device();

// Leaves `error` for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);

struct Counters {
    std::atomic<uint64_t> launches, allocations, waits;
};
extern Counters counters;

} // namespace emulation
