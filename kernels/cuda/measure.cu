// The kernels of the measure phases.
#include "kernels/cuda/kernels.cuh"

#include "kernels/phases/measure.h"
#include "kernels/phases/norm.h"

O8_KERNEL o8_measure_grads(const __grid_constant__ o8_tile_launch launch) {
    o8_work work{};
    if (o8_take_whole_tile(launch, work)) o8_measure_grad(&launch.plan, work.job, work.first_block);
}

#define DEFINE_KERNEL(name, spec)                                                                  \
    O8_KERNEL o8_measure_##name(const __grid_constant__ o8_tile_launch launch) {                   \
        o8_work work{};                                                                            \
        if (o8_take_whole_tile(launch, work))                                                      \
            o8_measure_rule(&launch.plan, work.job, work.first_block, spec);                       \
    }
O8_VARIANTS(DEFINE_KERNEL)
