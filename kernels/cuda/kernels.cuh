// What the CUDA kernels share: how they are declared, and how warps find their work.
#ifndef O8_CUDA_KERNELS_CUH
#define O8_CUDA_KERNELS_CUH

#define O8_ON_CUDA
#include "kernels/cuda/launch.h"
#include "kernels/rules/table.h"

static_assert(int{O8_CUDA_CHUNK} == O8_CHUNK);

// dispatch.c finds each kernel by its name.
#define O8_KERNEL extern "C" __global__ __launch_bounds__(O8_THREADS) void

// Passed through a shuffle, the number is known to be the same in all lanes. The compiler then
// keeps what follows from it in uniform registers, and needs no check for divergence before a
// collective.
O8_FN int o8_warp_in_block() { return (int)o8_warp_broadcast(threadIdx.x / O8_WARP_SIZE); }

struct o8_work {
    uint32_t job;
    int64_t first_block;
};

// Each lane tries a range, so that a thousand tensors take two loads in a row.
O8_FN o8_work o8_work_of_tile(const o8_tile_launch &launch, int64_t tile) {
    const o8_tile_range *ranges = launch.plan.ranges;
    o8_assume_global(ranges);
    uint32_t first = launch.first_range;
    O8_NO_UNROLL
    for (uint32_t count = launch.end_range - first; count > 1;) {
        count = (count + O8_WARP_SIZE - 1) / O8_WARP_SIZE;
        uint32_t tried = min(first + threadIdx.x % O8_WARP_SIZE * count, launch.end_range - 1);
        first = o8_warp_reduce<o8_maximum>(ranges[tried].first_tile <= tile ? tried : first);
    }
    return {ranges[first].job, (tile - ranges[first].first_tile) * O8_TILE_BLOCKS};
}

// The warp's O8_WARP_BLOCKS blocks of the thread block's tile.
O8_FN o8_work o8_share_of_tile(const o8_tile_launch &launch) {
    o8_work work = o8_work_of_tile(launch, launch.first_tile + blockIdx.x);
    work.first_block += o8_warp_in_block() * O8_WARP_BLOCKS;
    return work;
}

// False for the spare warps of the last thread block.
O8_FN bool o8_take_whole_tile(const o8_tile_launch &launch, o8_work &work) {
    int64_t tile = launch.first_tile + (int64_t)blockIdx.x * O8_WARPS + o8_warp_in_block();
    if (tile >= launch.end_tile) return false;
    work = o8_work_of_tile(launch, tile);
    return true;
}

#endif
