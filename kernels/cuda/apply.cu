// Every variant in every flavour.
#include "kernels/cuda/kernels.cuh"

#include "kernels/phases/apply.h"

#define DEFINE_KERNEL(flavour, name, spec)                                                         \
    O8_KERNEL o8_apply_##name##_##flavour(const __grid_constant__ o8_tile_launch launch) {         \
        o8_work work = o8_share_of_tile(launch);                                                   \
        o8_apply(&launch.plan, work.job, work.first_block, O8_WARP_BLOCKS, spec,                   \
                 O8_FLAVOUR_##flavour);                                                            \
    }
#define DEFINE_KERNELS(name, spec) O8_FLOAT_FLAVOURS(DEFINE_KERNEL, name, spec)
O8_VARIANTS(DEFINE_KERNELS)
