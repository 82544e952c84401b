// What the CUDA kernels share: their arguments, and how warps find their work.
#ifndef O8_CUDA_KERNELS_CUH
#define O8_CUDA_KERNELS_CUH

#include <cuda_runtime.h>

#define O8_ON_CUDA
#include "kernels/plan.h"
#include "kernels/rules/table.h"

constexpr unsigned O8_WARPS = 4; // in a thread block; they never communicate
constexpr unsigned O8_THREADS = O8_WARPS * O8_TEAM;

// Applying and converting split a tile among the warps, so that small steps still fill the device.
// Measuring gives each warp a whole tile, which its order of sums requires.
constexpr int O8_WARP_BLOCKS = O8_TILE_BLOCKS / O8_WARPS;

// A run of slots that share a kernel.
struct o8_tile_launch {
    o8_plan plan;
    uint32_t first_slot, end_slot;
    int64_t first_tile, end_tile;
};

struct o8_item_launch {
    o8_plan plan;
    o8_phase phase;
};

using o8_tile_kernel = void (*)(o8_tile_launch);
using o8_item_kernel = void (*)(o8_item_launch);
using o8_convert_kernel = void (*)(o8_conversion);

o8_tile_kernel o8_apply_kernel(int variant, o8_flavour flavour);
o8_tile_kernel o8_measure_kernel(o8_phase phase, int variant);
o8_tile_kernel o8_f64_kernel(o8_phase phase, int variant);
o8_item_kernel o8_team_item_kernel();   // a warp for each item: sums and the verdict
o8_item_kernel o8_thread_item_kernel(); // a thread for each item: decisions
o8_convert_kernel o8_conversion_kernel();

#define O8_KERNEL static __global__ __launch_bounds__(O8_THREADS) void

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
