// The only use of CUB. All 32 lanes take part in each function.
#ifndef O8_SIMD_WARP_CUH
#define O8_SIMD_WARP_CUH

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

static __device__ __forceinline__ uint32_t o8_warp_broadcast(uint32_t value) {
    return cub::ShuffleIndex<32>(value, 0, O8_ALL_LANES);
}

static __device__ __forceinline__ bool o8_warp_any(bool value) {
    return __any_sync(O8_ALL_LANES, value);
}

// A whole warp reduces without storage. CUB gives the result to lane 0 alone.
template <class Operation>
static __device__ __forceinline__ uint32_t o8_warp_reduce(uint32_t value) {
    cub::WarpReduce<uint32_t>::TempStorage storage;
    return o8_warp_broadcast(cub::WarpReduce<uint32_t>(storage).Reduce(value, Operation{}));
}

// Over each half of the warp, which reduces as a whole for one after the other. CUB's logical warps
// would each have their own mask, and with it a check for divergence.
template <class Operation>
static __device__ __forceinline__ uint32_t o8_half_warp_reduce(uint32_t value, uint32_t neutral) {
    unsigned half = threadIdx.x & 16;
    asm("" : "+r"(half)); // or nvcc would shift it down in every turn
    bool upper = half;
    uint32_t of_lower = o8_warp_reduce<Operation>(upper ? neutral : value);
    uint32_t of_upper = o8_warp_reduce<Operation>(upper ? value : neutral);
    return upper ? of_upper : of_lower;
}

// These two work within each group of `size` neighbouring lanes.
template <int size> static __device__ __forceinline__ uint32_t o8_sum_in_group(uint32_t value) {
#pragma unroll
    for (int distance = size / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(O8_ALL_LANES, value, distance);
    return value;
}

template <int size>
static __device__ __forceinline__ uint32_t o8_read_in_group(uint32_t value, int lane_modulo_size) {
    return __shfl_sync(O8_ALL_LANES, value, lane_modulo_size, size);
}

static __device__ __forceinline__ double o8_warp_shift_down(double value, int distance) {
    return cub::ShuffleDown<32>(value, distance, 31, O8_ALL_LANES);
}

#endif
