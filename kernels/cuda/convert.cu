// The kernel for conversions outside a step.
#include "kernels/cuda/kernels.cuh"

#include "kernels/phases/convert.h"

O8_KERNEL o8_convert_tiles(const __grid_constant__ o8_conversion conversion) {
    int64_t warp = (int64_t)blockIdx.x * O8_WARPS + o8_warp_in_block();
    o8_convert(&conversion, warp * O8_WARP_BLOCKS, O8_WARP_BLOCKS);
}

o8_convert_kernel o8_conversion_kernel() { return o8_convert_tiles; }
