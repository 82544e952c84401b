/* The apply phase: decode, update, write the weight, encode, in one pass over memory. */
#ifndef O8_PHASES_APPLY_H
#define O8_PHASES_APPLY_H

#include "kernels/phases/operands.h"

/* True if every element is usable, with a square too small to carry any finite sum to infinity. */
O8_FN bool o8_is_tame(const o8_element *elements) {
    o8_f squares = elements[0].grad * elements[0].grad;
    O8_EACH_VECTOR (i)
        if (i > 0) squares = squares + elements[i].grad * elements[i].grad;
    return o8_count(o8_less(squares, o8_splat(0x1p100F))) == O8_WIDTH;
}

/* What the rule has made of a chunk. */
typedef struct o8_outcome {
    o8_f weight[O8_PACK], direction[O8_PACK];
    o8_f number[O8_PACK][O8_MAX_STATES];
    bool has_moved; /* otherwise the weights have yet to follow the direction */
} o8_outcome;

/* Returns how many elements were left out. With `defer`, moving the weights may be left for later.
 */
O8_FN int o8_advance_chunk(const o8_rule_spec *spec, const o8_formats *formats, const o8_f *k,
                           o8_place place, o8_element *elements, bool defer, o8_outcome *outcome) {
    o8_f(*number)[O8_MAX_STATES] = outcome->number;
    if (O8_LIKELY(o8_is_whole(place) && o8_is_tame(elements))) {
        O8_EACH_VECTOR (i) {
            outcome->direction[i] = spec->update(&elements[i], k, spec->with);
            outcome->weight[i] = elements[i].weight;
            if (!defer) outcome->weight[i] = o8_move(elements[i].weight, outcome->direction[i], k);
            o8_to_numbers(formats, elements[i].state, k[O8_EPS], number[i]);
        }
        outcome->has_moved = !defer;
        return 0;
    }
    int left_out = O8_CHUNK;
    O8_EACH_VECTOR (i) {
        left_out -= o8_count(o8_advance_usable(spec, &elements[i], k));
        outcome->weight[i] = elements[i].weight;
        o8_to_numbers(formats, elements[i].state, k[O8_EPS], number[i]);
        O8_EACH_STATE(formats->count, number[i][s] = o8_clear_padding(number[i][s], place, i));
    }
    outcome->has_moved = true;
    return left_out;
}

O8_FN void o8_zero_chunk(const o8_floats *grad, o8_place place) {
    o8_u zeros[O8_PACK] = O8_ZERO;
    o8_store(grad->data, grad->dtype == O8_F32 ? 4 : 2, place, zeros);
}

O8_FN void o8_zero_blocks(const o8_operands *operands, o8_cursor cursor) {
    O8_NO_UNROLL
    O8_EACH_BLOCK (&cursor) {
        O8_EACH_CHUNK (chunk, &cursor)
            o8_zero_chunk(&operands->grad, o8_place_of(&cursor, chunk, operands->regular));
    }
}

/* A walk over some of a job's blocks. */
typedef struct o8_pass {
    o8_operands operands;
    o8_formats formats;
    const o8_f *k;
    o8_dithering dithering;
    uint32_t weight_phase;
    bool zero_grad;
    int left_out;
} o8_pass;

O8_FN void o8_deliver_chunk(const o8_pass *pass, int chunk, o8_place place, o8_outcome *outcome,
                            o8_dither *dither, o8_pending *pending, o8_extents *extents) {
    const o8_operands *operands = &pass->operands;
    o8_f weight[O8_PACK];
    O8_EACH_VECTOR (i) weight[i] = outcome->weight[i];
    if (O8_LIKELY(!outcome->has_moved))
        O8_EACH_VECTOR (i) weight[i] = o8_move(weight[i], outcome->direction[i], pass->k);
    o8_store_floats(&operands->weight, place, weight, dither);
    o8_hand_in(pending, extents, &operands->state, &pass->formats, chunk, place, outcome->number);
    if (pass->zero_grad) o8_zero_chunk(&operands->grad, place);
}

/* Writes the block's weights, and leaves its new state in `pending`. Where registers are few, two
 * short loops are quicker than one that spills, unless memory is the limit anyway. */
O8_FN o8_block_bounds o8_update_block(const o8_rule_spec *spec, o8_pass *pass,
                                      const o8_cursor *cursor, const o8_block_scales *scales,
                                      o8_pending *pending) {
    const o8_operands *operands = &pass->operands;
    const bool two_loops = O8_FEW_REGISTERS && o8_scaled_states(&pass->formats);
    int64_t index = pass->dithering.first_index + cursor->at + o8_chunk_offset(0);
    o8_dither dither = o8_dither_from(O8_WEIGHT_QUANTITY, pass->weight_phase, index,
                                      o8_dither_base(&operands->weight));
    o8_extents extents = o8_empty_extents();
    o8_outcome outcomes[O8_FEW_REGISTERS ? O8_OWN_CHUNKS : 1];
    O8_EACH_CHUNK (chunk, cursor) {
        o8_place place = o8_place_of(cursor, chunk, operands->regular);
        o8_outcome *outcome = &outcomes[two_loops ? chunk : 0];
        o8_element elements[O8_PACK];
        o8_load_elements(elements, operands, &pass->formats, scales, pass->k, place);
        pass->left_out +=
            o8_advance_chunk(spec, &pass->formats, pass->k, place, elements, two_loops, outcome);
        if (!two_loops) o8_deliver_chunk(pass, chunk, place, outcome, &dither, pending, &extents);
    }
    if (two_loops) {
        O8_EACH_CHUNK (chunk, cursor)
            o8_deliver_chunk(pass, chunk, o8_place_of(cursor, chunk, operands->regular),
                             &outcomes[chunk], &dither, pending, &extents);
    }
    return o8_bound_block(&pass->formats, &extents);
}

/* A block's bounds and scales take long to arrive. A GPU turns to other warps meanwhile; a CPU
 * encodes the block before. */
O8_FN void o8_walk(const o8_rule_spec *spec, o8_pass *pass, o8_cursor cursor) {
    const o8_blocks *state = &pass->operands.state;
    const o8_formats *formats = &pass->formats;
    enum { LAG = O8_TEAM == 1 };
    o8_pending pending[1 + LAG];
    o8_cursor behind = cursor;
    o8_encoders encoders = O8_ZERO;
    behind.blocks_left = 0;
    O8_NO_UNROLL
    while (cursor.blocks_left + LAG > 0) {
        bool updates = !LAG || cursor.blocks_left > 0;
        o8_block_scales scales = O8_ZERO;
        o8_block_bounds bounds = O8_ZERO;
        if (updates) {
            scales = o8_load_scales(state, formats, cursor.block);
            bounds = o8_update_block(spec, pass, &cursor, &scales, &pending[cursor.block & LAG]);
        }
        if (LAG && behind.blocks_left > 0)
            o8_encode_block(state, formats, &behind, &pending[behind.block & LAG], &encoders,
                            &pass->dithering, pass->operands.regular);
        if (updates) encoders = o8_settle_scales(state, formats, cursor.block, &bounds, &scales);
        if (!LAG)
            o8_encode_block(state, formats, &cursor, pending, &encoders, &pass->dithering,
                            pass->operands.regular);
        behind = cursor;
        o8_next_block(&cursor);
    }
}

O8_FN void o8_apply(const o8_plan *plan, uint32_t job_index, int64_t first_block, int block_count,
                    o8_rule_spec spec, o8_flavour flavour) {
    const o8_job *job = &plan->jobs[job_index];
    const o8_decision *decision = &plan->decisions[job_index];
    o8_pass pass;
    pass.operands = o8_operands_of(job, flavour);
    pass.zero_grad = plan->config.zero_grad;
    o8_cursor cursor = o8_cursor_over(&pass.operands.state, first_block, block_count);
    if (decision->skip) {
        if (pass.zero_grad) o8_zero_blocks(&pass.operands, cursor);
        return;
    }
    const uint32_t *phase = decision->dither_phase;
    const o8_dithering dithering = {true, {phase[0], phase[1], phase[2]}, job->first_index};
    pass.dithering = dithering;
    pass.weight_phase = phase[O8_WEIGHT_QUANTITY];
    pass.formats = o8_formats_of(&spec, o8_storage_of(flavour));
    pass.left_out = 0;
    o8_f k[O8_COEFS];
    o8_load_coefficients(k, decision);
    pass.k = k;
    o8_walk(&spec, &pass, cursor);
    o8_report_left_out(plan, job, pass.left_out);
}

#endif
