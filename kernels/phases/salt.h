/* Keeps the dither from repeating when an optimizer is rebuilt or its state is cleared.
 *
 * Step counts then repeat, and gradients may too, so that only the weights tell one step from
 * another. In a tensor's first steps each block's key therefore takes in a hash of weights: its
 * salt. If none of those weights moves, the next step rounds alike and they stay for ever. So a
 * block's own weights serve only if one of them is sure to move, and otherwise its whole tile's do.
 * The first kind of salt does not depend on how the tensor is sharded.
 *
 * kernels/cpu/salt.h and kernels/cuda/salt.cuh put these parts together. */
#ifndef O8_PHASES_SALT_H
#define O8_PHASES_SALT_H

#include "kernels/phases/cursor.h"
#include "kernels/phases/operands.h"

O8_FN bool o8_takes_salt(const o8_operands *operands) {
    bool white = operands->formats.count && o8_traits[operands->formats.state[0].code].uses_white;
    return (o8_is_dithered(&operands->weight) || white) && o8_is_young(&operands->keys);
}

/* The hash is a sum of weights times factors, so that it has no order. */
O8_FN o8_u o8_hash_factors_from(int index_in_block) {
    o8_u x = (o8_iota() + (uint32_t)(index_in_block + 1)) * O8_GOLDEN_RATIO_BITS;
    return ((x ^ x >> 15) * x) | 1U;
}

/* Of the cursor's block, or 0 past the end. All teams of a warp call it together. `misalignment` is
 * as o8_rotated_position() takes it, and does not change the hash. */
O8_FN uint32_t o8_hash_block(const o8_operands *operands, const o8_cursor *cursor,
                             uint32_t misalignment) {
    const int length = cursor->blocks_left > 0 ? o8_block_length(cursor) : 0;
    o8_u sum = o8_splat_u(0);
    O8_UNROLL
    for (int chunk = 0; chunk < O8_OWN_CHUNKS; chunk++) {
        const o8_position position =
            o8_rotated_position(cursor->at, length, o8_chunk_offset(chunk), misalignment);
        if (!o8_has_elements(position)) break;
        const int first = (int)(position.at - cursor->at);
        o8_f weight[O8_PACK];
        o8_load_floats(weight, &operands->weight, position);
        O8_EACH_VECTOR (i) {
            o8_u bits = o8_bits(o8_min(weight[i], o8_splat(INFINITY))); /* back ends' NaNs differ */
            sum += (bits ^ bits >> 16) *
                   o8_hash_factors_from(first + o8_offset_of_vector(position, i));
        }
    }
    const uint32_t hash = o8_team_sum(o8_sum_of_lanes(sum));
    return length ? o8_mix32(hash + operands->first_index + (uint32_t)cursor->at) : 0;
}

/* At least the distance from a dithered weight to the next one that can be stored. */
O8_FN o8_f o8_spacing_bound(const o8_floats *floats, o8_f weight) {
    const float finer = floats->rounding == O8_ROUND_RESIDUAL8 ? 0x1p-8F : 1;
    if (floats->dtype == O8_BF16) return o8_abs(weight) * (0x1p-7F * finer);
    return o8_max_abs(o8_splat(0x1p-14F), weight) * (0x1p-10F * finer);
}

O8_FN bool o8_any_moves_far(const o8_rule_spec *rule, const o8_operands *operands,
                            const o8_f *weight, const o8_f *grad, o8_watch *watch) {
    O8_EACH_VECTOR (i) {
        const o8_mask has_grad = o8_less(o8_splat(0), o8_abs(grad[i]));
        if (!o8_any_lane(has_grad)) continue;
        o8_element element = O8_ZERO;
        o8_set_element(&element, weight[i], grad[i], operands->k);
        element.watch = watch;
        o8_advance_usable(rule, &element, operands->k);
        const o8_mask far = o8_less(o8_spacing_bound(&operands->weight, weight[i]),
                                    o8_abs(element.weight - weight[i]));
        if (o8_any_lane(o8_both(has_grad, far))) return true;
    }
    return false;
}

/* Whether a gradient would take its weight in the chunk past the next one, however it is rounded.
 * It supposes fresh state, as after a rebuild, and so need not read any. */
O8_FN bool o8_surely_moves(const o8_rule_spec *rule, const o8_operands *operands,
                           o8_position position) {
    o8_f weight[O8_PACK];
    o8_f grad[O8_PACK];
    o8_load_floats(weight, &operands->weight, position);
    o8_load_floats(grad, &operands->grad, position);
    o8_watch watch = o8_new_watch();
    const bool moves = o8_any_moves_far(rule, operands, weight, grad, &watch);
    if (!o8_takes_roots(rule) || o8_stayed_in_range(&watch, operands->k[O8_EPS])) return moves;
    return o8_any_moves_far(rule, operands, weight, grad, NULL);
}

O8_FN uint32_t o8_salted_block_key(const o8_operands *operands, uint32_t salt) {
    return o8_mix32(operands->keys.block + salt);
}

#endif
