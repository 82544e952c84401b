// The specialized kernels of kernels/phases/catalog.h. Half a warp takes a block, so that a thread
// has two chunks in flight, and one run of the scales' arithmetic serves two blocks.
#define O8_TEAM_THREADS 16
#include "kernels/cuda/apply.cuh"

// Thread blocks on a multiprocessor. Four leave each thread 128 registers, and three 168, which
// wider loads need.
constexpr int o8_resident_blocks(o8_storage storage, o8_dtype weight) {
    return storage == O8_STORE_ADAPTIVE && weight != O8_F32 ? 4 : 3;
}

#define DEFINE_KERNEL(name, variant, storage, weight, ...)                                         \
    extern "C" __global__ __launch_bounds__(                                                       \
        O8_THREADS, o8_resident_blocks(O8_STORE_##storage, O8_##weight)) void                      \
    name(const __grid_constant__ o8_tile_launch launch) {                                          \
        o8_apply(launch, o8_spec_of_##variant(),                                                   \
                 O8_FIXED_PRECISIONS(storage, weight, __VA_ARGS__));                               \
    }
O8_SPECIALIZED_KERNELS(DEFINE_KERNEL)
