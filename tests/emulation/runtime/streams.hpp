// Streams: the order between them, and capture.
#pragma once

#include "queue.hpp"

#include <cuda_runtime_api.h>

#include <optional>

struct CUgraph_st {
    std::vector<emulation::Task> tasks;
};

namespace emulation {

// Empty if the handle names no stream.
std::optional<int> device_of(cudaStream_t handle);

// Queues the task, or records it if the stream is capturing. `end`, if given, receives the moment
// when a queued task has run.
cudaError_t submit(cudaStream_t handle, Task task, Queue::Point *end = nullptr);

// For calls that allocate or wait: fails, and spoils the capture, if one forbids them.
cudaError_t refuse_during_capture();

void wait_for_device(int device);

} // namespace emulation
