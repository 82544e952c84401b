#include "device.hpp"

#include <emulation.h>

#include <cstdio>
#include <utility>

namespace {
thread_local int thread_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

bool exists(int device) { return device >= 0 && device < emulation::device_count; }
} // namespace

namespace emulation {

Counters counters;

int current_device() { return thread_device; }

cudaError_t fail(cudaError_t error) { return last_error = error; }

} // namespace emulation

using namespace emulation;

o8_emulation_counters o8_emulation_read_counters() {
    return {counters.launches, counters.allocations, counters.waits};
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid grid or block size";
    case cudaErrorInsufficientDriver: return "the driver is missing or too old";
    case cudaErrorNoDevice: return "no device";
    case cudaErrorInvalidDevice: return "invalid device number";
    case cudaErrorInvalidResourceHandle: return "invalid handle, or a stream of another device";
    case cudaErrorIllegalState: return "not allowed in the present state";
    case cudaErrorNotReady: return "queued work has not finished";
    case cudaErrorStreamCaptureUnsupported: return "not allowed during stream capture";
    case cudaErrorStreamCaptureInvalidated: return "an earlier error spoiled the capture";
    case cudaErrorStreamCaptureImplicit: return "the legacy stream would wait for a capture";
    }
    return "unknown error";
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = device_count;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = thread_device;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    if (!exists(device)) return fail(cudaErrorInvalidDevice);
    thread_device = device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    if (!exists(device)) return fail(cudaErrorInvalidDevice);
    std::snprintf(properties->name, sizeof properties->name, "host emulation, not a GPU");
    return cudaSuccess;
}
