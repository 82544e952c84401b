// The kernels that run once for each job.
#include "kernels/cuda/kernels.cuh"

#include "kernels/phases/decide.h"

O8_KERNEL o8_sum_or_judge(const __grid_constant__ o8_item_launch launch) {
    uint32_t item = blockIdx.x * O8_WARPS + o8_warp_in_block();
    if (item >= o8_item_count(&launch.plan, launch.phase)) return;
    if (launch.phase == O8_JUDGE)
        o8_judge(&launch.plan);
    else
        o8_sum_job(&launch.plan, item, launch.phase);
}

O8_KERNEL o8_decide_items(const __grid_constant__ o8_item_launch launch) {
    uint32_t item = blockIdx.x * O8_THREADS + threadIdx.x;
    if (item < o8_item_count(&launch.plan, launch.phase))
        o8_decide(&launch.plan, item, launch.phase);
}
