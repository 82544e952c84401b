// The kernel for conversions outside a step.
#include "kernels/cuda/kernels.cuh"

#include "kernels/phases/convert.h"

O8_KERNEL o8_convert_tiles(const __grid_constant__ o8_conversion conversion) {
    int64_t warp = (int64_t)blockIdx.x * O8_WARPS + o8_warp_in_block();
    o8_convert(&conversion, warp * O8_WARP_BLOCKS, O8_WARP_BLOCKS);
}

// For calls that count rejects and bring no counter.
extern "C" {
__device__ uint64_t o8_reject_counters[O8_REJECT_COUNTERS];
}
