// The runtime's memory calls. All host memory is pageable.
#include "allocations.hpp"
#include "device.hpp"
#include "streams.hpp"

#include <cstring>

using namespace emulation;

namespace {

enum class Place { host, device, past_the_end };

Place place_of(const void *pointer, size_t bytes) {
    const auto allocation = allocation_at(pointer);
    if (!allocation) return Place::host;
    const size_t offset = static_cast<const char *>(pointer) - allocation->begin;
    return bytes <= allocation->bytes - offset ? Place::device : Place::past_the_end;
}

bool matches(cudaMemcpyKind kind, Place to, Place from) {
    switch (kind) {
    case cudaMemcpyHostToHost: return from == Place::host && to == Place::host;
    case cudaMemcpyHostToDevice: return from == Place::host && to == Place::device;
    case cudaMemcpyDeviceToHost: return from == Place::device && to == Place::host;
    case cudaMemcpyDeviceToDevice: return from == Place::device && to == Place::device;
    case cudaMemcpyDefault: return from != Place::past_the_end && to != Place::past_the_end;
    }
    return false;
}

void copy(void *to, const void *from, size_t bytes) {
    const Access access = Access::to_allocations_at({to, from});
    std::memcpy(to, from, bytes);
}

bool is_capturing(cudaStream_t stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    cudaStreamIsCapturing(stream, &status);
    return status != cudaStreamCaptureStatusNone;
}

// CUDA reads pageable memory during the call, but a graph keeps only its address.
Task copy_task(void *to, const void *from, size_t bytes, cudaStream_t stream) {
    if (allocation_at(from) || is_capturing(stream)) return [=] { copy(to, from, bytes); };
    const char *source = static_cast<const char *>(from);
    return [to, staged = std::vector<char>(source, source + bytes)] {
        copy(to, staged.data(), staged.size());
    };
}

} // namespace

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
    counters.allocations++;
    if (const cudaError_t error = refuse_during_capture()) return error;
    *pointer = bytes ? allocate(bytes, current_device()) : nullptr;
    return *pointer || !bytes ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void *pointer) {
    if (!pointer) return cudaSuccess;
    const auto allocation = allocation_at(pointer);
    if (!allocation || allocation->begin != pointer) return fail(cudaErrorInvalidValue);
    if (const cudaError_t error = refuse_during_capture()) return error;
    wait_for_device(allocation->device);
    deallocate(pointer);
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer) {
    constexpr int no_device = -2;
    void *address = const_cast<void *>(pointer);
    if (const auto allocation = allocation_at(pointer))
        *attributes = {cudaMemoryTypeDevice, allocation->device, address, nullptr};
    else
        *attributes = {cudaMemoryTypeUnregistered, no_device, nullptr, address};
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    if (bytes == 0) return cudaSuccess;
    if (!to || !from || !matches(kind, place_of(to, bytes), place_of(from, bytes)))
        return fail(cudaErrorInvalidValue);
    // A copy to pageable memory blocks in practice. CUDA does not promise it, so it stays queued.
    if (!allocation_at(to)) counters.waits++;
    return submit(stream, copy_task(to, from, bytes, stream));
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
    const bool to_host = !allocation_at(to), from_host = !allocation_at(from);
    if (from_host)
        if (const cudaError_t error = cudaStreamSynchronize(nullptr)) return error;
    if (const cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, nullptr)) return error;
    return to_host ? cudaStreamSynchronize(nullptr) : cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    if (bytes == 0) return cudaSuccess;
    if (place_of(to, bytes) != Place::device) return fail(cudaErrorInvalidValue);
    return submit(stream, [=] {
        const Access access = Access::to_allocations_at({to});
        std::memset(to, value, bytes);
    });
}

cudaError_t cudaMemset(void *to, int value, size_t bytes) {
    return cudaMemsetAsync(to, value, bytes, nullptr);
}
