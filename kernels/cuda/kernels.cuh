// What the CUDA kernels share: how they are declared, and how warps find their work.
#ifndef O8_CUDA_KERNELS_CUH
#define O8_CUDA_KERNELS_CUH

#define O8_ON_CUDA
#include "kernels/cuda/launch.h"
#include "kernels/rules/table.h"

static_assert(int{O8_WARP_SIZE} == O8_TEAM && int{O8_CUDA_CHUNK} == O8_CHUNK);

// dispatch.c finds each kernel by its name.
#define O8_KERNEL extern "C" __global__ __launch_bounds__(O8_THREADS) void

// Passed through a shuffle, the number is known to be the same in all lanes. The compiler then
// keeps what follows from it in uniform registers, and needs no check for divergence before a
// collective.
O8_FN int o8_warp_in_block() { return (int)o8_warp_broadcast(threadIdx.x / O8_TEAM); }

struct o8_work {
    uint32_t job;
    int64_t first_block;
};

O8_FN o8_work o8_work_of_tile(const o8_tile_launch &launch, int64_t tile) {
    const o8_slot *slots = launch.plan.slots;
    const o8_slot &slot = slots[o8_find_slot(slots, launch.first_slot, launch.end_slot, tile)];
    return {slot.job, (tile - slot.first_tile) * O8_TILE_BLOCKS};
}

O8_FN o8_work o8_share_of_tile(const o8_tile_launch &launch) {
    o8_work work = o8_work_of_tile(launch, launch.first_tile + blockIdx.x);
    work.first_block += (int64_t)o8_warp_in_block() * O8_WARP_BLOCKS;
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
