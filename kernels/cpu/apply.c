/* The kernels of kernels/phases/catalog.h, compiled once for each instruction set. */
#include "kernels/cpu/apply.h"
#include "kernels/cpu/kernels.h"

#define DEFINE_SALT(variant, spec)                                                                 \
    __attribute__((noinline)) O8_CPU_KERNEL salt_##variant(const o8_plan *plan, uint32_t job,      \
                                                           o8_cursor cursor, o8_tile_salt *tile) { \
        o8_salt_blocks(plan, job, cursor, tile, o8_spec_of_##variant());                           \
    }
O8_KERNEL_VARIANTS(DEFINE_SALT)

#define DEFINE_CAREFUL(variant, storage)                                                           \
    __attribute__((noinline)) O8_CPU_KERNEL careful_##variant##_##storage(                         \
        const o8_plan *plan, uint32_t job, o8_cursor cursor, o8_waiting_block *block,              \
        o8_extents *extents, int *left_out) {                                                      \
        o8_apply_carefully(plan, job, cursor, block, extents, left_out, o8_spec_of_##variant(),    \
                           O8_STORE_##storage);                                                    \
    }

#define DEFINE_KERNEL(name, variant, storage, precisions)                                          \
    O8_CPU_KERNEL name(const o8_plan *plan, uint32_t job, int64_t first_block, int block_count) {  \
        o8_apply(plan, job, first_block, block_count, o8_spec_of_##variant(), precisions,          \
                 careful_##variant##_##storage, salt_##variant);                                   \
    }

#define DEFINE_GENERAL(name, variant, storage)                                                     \
    DEFINE_CAREFUL(variant, storage)                                                               \
    DEFINE_KERNEL(general_##variant##_##storage, variant, storage,                                 \
                  o8_any_precisions(O8_STORE_##storage))
#define DEFINE_GENERALS(variant, spec) O8_GENERAL_KERNELS_OF(DEFINE_GENERAL, variant)
O8_KERNEL_VARIANTS(DEFINE_GENERALS)

#define GENERAL(name, variant, storage) general_##variant##_##storage,
#define GENERALS(variant, spec) O8_GENERAL_KERNELS_OF(GENERAL, variant)

#ifdef O8_LANES_PORTABLE
/* It is far from the memory's pace, so specialized kernels would gain it nothing. */
#define SPECIALIZED(name, variant, storage, ...) GENERAL(name, variant, storage)
#else
#define DEFINE_SPECIALIZED(name, variant, storage, ...)                                            \
    DEFINE_KERNEL(name, variant, storage, O8_FIXED_PRECISIONS(storage, __VA_ARGS__))
O8_SPECIALIZED_KERNELS(DEFINE_SPECIALIZED)
#define SPECIALIZED(name, ...) name,
#endif

const o8_apply_fn O8_FOR_ISA(o8_apply_)[O8_FIRST_F64_KERNEL] = {O8_SPECIALIZED_KERNELS(SPECIALIZED)
                                                                    O8_KERNEL_VARIANTS(GENERALS)};
