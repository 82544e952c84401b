// The kernel that gives a warp to each job, for its sums and its decision.
#include "kernels/cuda/kernels.cuh"

#include "kernels/phases/decide.h"

O8_KERNEL o8_run_items(const __grid_constant__ o8_item_launch launch) {
    uint32_t item = blockIdx.x * O8_WARPS + o8_warp_in_block();
    if (item < o8_item_count(&launch.plan, launch.phase))
        o8_run_item(&launch.plan, item, launch.phase);
}
