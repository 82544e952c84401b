// The only use of CUB. All 32 lanes take part in each function.
#ifndef O8_CUDA_WARP_CUH
#define O8_CUDA_WARP_CUH

#include <cub/util_ptx.cuh>
#include <cub/version.cuh>
#include <cub/warp/warp_reduce.cuh>

#include <stdint.h>

// CUB turns only its own functors into one redux.sync.
#if CUB_VERSION >= 200800
#include <cuda/functional>
using o8_maximum = cuda::maximum<>;
using o8_minimum = cuda::minimum<>;
#else
using o8_maximum = cub::Max;
using o8_minimum = cub::Min;
#endif

constexpr unsigned O8_ALL_LANES = 0xffffffffU;

// A whole warp reduces by shuffles, and the storage is empty.
template <class Operation>
static __device__ __forceinline__ uint32_t o8_warp_reduce(uint32_t value) {
    cub::WarpReduce<uint32_t>::TempStorage storage;
    return cub::WarpReduce<uint32_t>(storage).Reduce(value, Operation{});
}

// Only lane 0 gets the result of these two.
static __device__ __forceinline__ uint32_t o8_warp_max(uint32_t value) {
    return o8_warp_reduce<o8_maximum>(value);
}

static __device__ __forceinline__ uint32_t o8_warp_min(uint32_t value) {
    return o8_warp_reduce<o8_minimum>(value);
}

static __device__ __forceinline__ uint32_t o8_warp_broadcast(uint32_t value) {
    return cub::ShuffleIndex<32>(value, 0, O8_ALL_LANES);
}

static __device__ __forceinline__ double o8_warp_shift_down(double value, int distance) {
    return cub::ShuffleDown<32>(value, distance, 31, O8_ALL_LANES);
}

#endif
