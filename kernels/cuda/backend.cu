// The CUDA back end: devices, memory, and the launches of each phase.
#include "kernels/cuda/kernels.cuh"

#include "kernels/backend.h"

#include <launch.cuh>

#include <cstring>

namespace {

cudaStream_t stream_of(const o8_session *session) {
    return static_cast<cudaStream_t>(session->stream);
}

o8_status check(o8_session *session, cudaError_t error) {
    if (error == cudaSuccess) return O8_OK;
    (void)cudaGetLastError(); // it is reported here, and the caller's next check should not find it
    session->failure = cudaGetErrorString(error);
    return error == cudaErrorMemoryAllocation ? O8_OUT_OF_MEMORY : O8_DEVICE_ERROR;
}

o8_status open_device(o8_session *session) {
    session->name = "cuda";
    session->chunk = O8_CHUNK;
    session->alignment = sizeof(uint4);
    cudaError_t error = cudaGetDevice(&session->previous_device);
    if (error == cudaSuccess && session->previous_device != session->device.index)
        error = cudaSetDevice(session->device.index);
    return check(session, error) ? O8_UNAVAILABLE : O8_OK;
}

void close_device(o8_session *session) {
    if (session->previous_device != session->device.index)
        (void)cudaSetDevice(session->previous_device);
}

// The wait orders the zeros before the work of streams that do not block on the default one.
o8_status allocate(o8_session *session, void **memory, size_t bytes) {
    cudaError_t error = cudaMalloc(memory, bytes);
    if (error != cudaSuccess) return check(session, error);
    error = cudaMemsetAsync(*memory, 0, bytes, stream_of(session));
    if (error == cudaSuccess) error = cudaStreamSynchronize(stream_of(session));
    if (error != cudaSuccess) (void)cudaFree(*memory);
    return check(session, error);
}

void release(o8_session *session, void *memory) { (void)check(session, cudaFree(memory)); }

o8_status copy(o8_session *session, void *target, const void *source, size_t bytes) {
    cudaError_t error =
        cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream_of(session));
    return check(session, error == cudaSuccess ? cudaStreamSynchronize(stream_of(session)) : error);
}

o8_status wait_for_all(o8_session *session) { return check(session, cudaDeviceSynchronize()); }

bool can_reach(o8_session *session, const void *address) {
    cudaPointerAttributes attributes{};
    if (check(session, cudaPointerGetAttributes(&attributes, address))) return false;
    if (attributes.type == cudaMemoryTypeDevice) return attributes.device == session->device.index;
    return attributes.type != cudaMemoryTypeUnregistered;
}

// The table travels as kernel arguments: a launch copies them at once and a graph keeps them, where
// a memcpy would need pinned memory that outlives the call.
template <unsigned capacity> struct parcel {
    uint64_t *target;
    uint64_t count;
    uint64_t word[capacity];
};

template <unsigned capacity>
__global__ void o8_unpack_parcel(const __grid_constant__ parcel<capacity> sent) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < sent.count) sent.target[i] = sent.word[i];
}

template <unsigned capacity>
cudaError_t send(uint64_t *&target, const uint64_t *&words, size_t &left, cudaStream_t stream) {
    parcel<capacity> sent{target, left < capacity ? left : capacity, {}};
    std::memcpy(sent.word, words, sent.count * sizeof *words);
    target += sent.count;
    words += sent.count;
    left -= sent.count;
    // Lanes read arguments one address at a time, so the work is spread over many small blocks.
    auto blocks = static_cast<unsigned>(o8_divide_up(static_cast<int64_t>(sent.count), O8_TEAM));
    return o8_launch(o8_unpack_parcel<capacity>, blocks, O8_TEAM, stream, sent);
}

o8_status upload(o8_session *session, void *target, const void *table, size_t bytes) {
    constexpr unsigned small = 510;  // words: 4 KB, the cheapest launch
    constexpr unsigned large = 4093; // the limit of 32764 bytes
    auto *next = static_cast<uint64_t *>(target);
    const auto *words = static_cast<const uint64_t *>(table);
    cudaError_t error = cudaSuccess;
    for (size_t left = bytes / sizeof *words; left > 0 && error == cudaSuccess;)
        error = left <= small ? send<small>(next, words, left, stream_of(session))
                              : send<large>(next, words, left, stream_of(session));
    return check(session, error);
}

o8_tile_kernel tile_kernel(o8_phase phase, const o8_slot &slot) {
    if (slot.flavour == O8_FLAVOUR_f64) return o8_f64_kernel(phase, slot.variant);
    if (phase == O8_APPLY)
        return o8_apply_kernel(slot.variant, static_cast<o8_flavour>(slot.flavour));
    return o8_measure_kernel(phase, slot.variant);
}

cudaError_t run_tiles(o8_phase phase, const o8_plan &plan, const o8_slot *slots,
                      cudaStream_t stream) {
    cudaError_t error = cudaSuccess;
    for (uint32_t first = 0, end = 0; first < plan.slot_count && error == cudaSuccess;
         first = end) {
        o8_tile_kernel kernel = tile_kernel(phase, slots[first]);
        while (end < plan.slot_count && tile_kernel(phase, slots[end]) == kernel) end++;
        o8_tile_launch launch{plan, first, end, slots[first].first_tile, slots[end].first_tile};
        int64_t blocks =
            o8_divide_up(launch.end_tile - launch.first_tile, phase == O8_APPLY ? 1 : O8_WARPS);
        error = o8_launch(kernel, static_cast<unsigned>(blocks), O8_THREADS, stream, launch);
    }
    return error;
}

cudaError_t run_items(o8_phase phase, const o8_plan &plan, cudaStream_t stream) {
    bool by_thread = phase == O8_PROPOSE || phase == O8_DECIDE;
    int64_t blocks = o8_divide_up(o8_item_count(&plan, phase), by_thread ? O8_THREADS : O8_WARPS);
    if (blocks == 0) return cudaSuccess;
    return o8_launch(by_thread ? o8_thread_item_kernel() : o8_team_item_kernel(),
                     static_cast<unsigned>(blocks), O8_THREADS, stream,
                     o8_item_launch{plan, phase});
}

o8_status run(o8_session *session, o8_phase phase, const o8_plan *plan, const o8_slot *slots) {
    return check(session, o8_runs_over_tiles(phase)
                              ? run_tiles(phase, *plan, slots, stream_of(session))
                              : run_items(phase, *plan, stream_of(session)));
}

o8_status convert(o8_session *session, const o8_conversion *conversion) {
    int64_t tiles = o8_tile_count(conversion->state.rows, conversion->state.row_length);
    if (tiles == 0) return O8_OK;
    return check(session, o8_launch(o8_conversion_kernel(), static_cast<unsigned>(tiles),
                                    O8_THREADS, stream_of(session), *conversion));
}

} // namespace

const o8_backend o8_cuda_backend = {open_device,  close_device, allocate, release, copy,
                                    wait_for_all, can_reach,    upload,   run,     convert};
