// The general kernels of kernels/phases/catalog.h. A whole warp takes a block, which halves their
// code.
#include "kernels/cuda/apply.cuh"

#define DEFINE_KERNEL(name, variant, storage)                                                      \
    O8_KERNEL name(const __grid_constant__ o8_tile_launch launch) {                                \
        o8_apply(launch, o8_spec_of_##variant(), o8_any_precisions(O8_STORE_##storage));           \
    }
#define DEFINE_KERNELS(variant, spec) O8_GENERAL_KERNELS_OF(DEFINE_KERNEL, variant)
O8_KERNEL_VARIANTS(DEFINE_KERNELS)
