/* Every variant in every flavour, compiled once for each instruction set. */
#include "kernels/phases/apply.h"
#include "kernels/cpu/kernels.h"

#define DEFINE_KERNEL(flavour, name, spec)                                                         \
    O8_CPU_KERNEL name##_##flavour(const o8_plan *plan, uint32_t job, int64_t first_block,         \
                                   int block_count) {                                              \
        o8_apply(plan, job, first_block, block_count, spec, O8_FLAVOUR_##flavour);                 \
    }
#define KERNEL(flavour, name) name##_##flavour,

#ifdef O8_LANES_PORTABLE
/* It is far from the memory's pace, so the regular flavours would gain it nothing. */
#define DEFINE_KERNELS(name, spec) O8_GENERAL_FLAVOURS(DEFINE_KERNEL, name, spec)
#define STAND_IN(flavour, name) name##_adaptive,
#define ROW(name, spec) {O8_REGULAR_FLAVOURS(STAND_IN, name) O8_GENERAL_FLAVOURS(KERNEL, name)},
#else
#define DEFINE_KERNELS(name, spec) O8_FLOAT_FLAVOURS(DEFINE_KERNEL, name, spec)
#define ROW(name, spec) {O8_FLOAT_FLAVOURS(KERNEL, name)},
#endif

O8_VARIANTS(DEFINE_KERNELS)
const o8_apply_fn O8_FOR_ISA(o8_apply_)[O8_VARIANT_COUNT][O8_FLAVOUR_COUNT] = {O8_VARIANTS(ROW)};
