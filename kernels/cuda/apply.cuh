// The apply phase on CUDA: decode, update, write the weight and encode, in one pass over memory.
// This is the body of every o8_apply_ kernel that kernels/phases/catalog.h names.
//
// A thread block takes a tile, and each team of threads takes some of its blocks, one in each turn
// of the loop. In it nothing is shared but the team's extents. docs/architecture.md says how to
// tune it.
#ifndef O8_CUDA_APPLY_CUH
#define O8_CUDA_APPLY_CUH

#include "kernels/cuda/layout.cuh"
#include "kernels/cuda/salt.cuh"
#include "kernels/phases/update.h"

enum { O8_TEAM_BLOCKS = O8_WARP_BLOCKS / (O8_WARP_SIZE / O8_TEAM) };

// A thread's way through its team's blocks. The operands point at the block in hand.
struct o8_walk {
    o8_operands operands;
    o8_cursor cursor;
    int length; // of the block in hand; 0 once the team has none left
    bool regular, interleaved;
    int start, misalignment; // for regular and for rotated positions
};

O8_FN void o8_take_block(o8_walk &walk) {
    int length = walk.cursor.blocks_left > 0 ? o8_block_length(&walk.cursor) : 0;
    walk.length = (int)o8_computed_once(length);
}

O8_FN o8_cursor o8_blocks_of_team(const o8_job &job, int64_t warp_block) {
    unsigned team = threadIdx.x % O8_WARP_SIZE / O8_TEAM;
    return o8_cursor_over(&job.state, warp_block + team * O8_TEAM_BLOCKS, O8_TEAM_BLOCKS);
}

O8_FN void o8_begin_walk(o8_walk &walk, const o8_job &job, o8_cursor blocks, o8_precisions fixed) {
    walk.cursor = blocks;
    walk.regular = fixed.is_specialized;
    walk.interleaved = o8_writes_floats(fixed.storage, walk.operands.weight);
    walk.start = walk.regular ? (int)o8_computed_once(o8_regular_start(walk.interleaved)) : 0;
    walk.misalignment = job.misalignment;
    o8_advance_operands(&walk.operands, walk.cursor.block, walk.cursor.at + walk.start);
    o8_take_block(walk);
}

O8_FN void o8_walk_on(o8_walk &walk) {
    o8_advance_operands(&walk.operands, 1, (unsigned)walk.length);
    o8_pass_block(&walk.cursor, walk.length);
    o8_take_block(walk);
}

O8_FN o8_position o8_position_in(const o8_walk &walk, int chunk) {
    return walk.regular ? o8_regular_position(walk.length - walk.start, chunk, walk.interleaved)
                        : o8_rotated_position(0, walk.length, o8_chunk_offset(chunk),
                                              (uint32_t)walk.cursor.at + walk.misalignment);
}

// NOLINTBEGIN(bugprone-macro-parentheses): it declares the names
#define O8_EACH_OWN_CHUNK(chunk, position, walk)                                                   \
    O8_UNROLL                                                                                      \
    for (int chunk = 0; (chunk) < O8_OWN_CHUNKS; (chunk)++)                                        \
        if (const o8_position position = o8_position_in(walk, chunk); o8_has_elements(position))
// NOLINTEND(bugprone-macro-parentheses)

// A thread that goes element by element waits for one array after the other. They are then in L2.
O8_FN void o8_prefetch_next_block(o8_walk walk) {
    o8_walk_on(walk);
    const o8_operands &operands = walk.operands;
    const o8_floats weight = o8_leading_floats(&operands.weight);
    const int at = o8_chunk_offset(0);
    if (at >= walk.length) return;
    o8_prefetch(weight.data, o8_float_width(&weight), at);
    o8_prefetch(operands.grad.data, o8_float_width(&operands.grad), at);
    O8_EACH_STATE(
        operands.formats.count,
        o8_prefetch(operands.state.values[s], o8_code_width(operands.formats.state[s].code), at));
}

// The default codec's extents are of the very roots and quotients that a watch notes. If both start
// alike, the compiler takes each maximum and minimum once.
O8_FN o8_watch o8_watch_beside(const o8_formats &formats, const o8_extents &extents) {
    o8_watch watch = o8_new_watch();
    if (formats.state[0].code == O8_CODE_RANGE) {
        watch.least_root_key = extents.state[0].least_key;
        watch.largest_root = extents.state[0].absmax;
    }
    if (formats.state[1].form == O8_AS_RATIO)
        watch.largest_quotient = o8_from_bits(extents.state[1].absmax);
    return watch;
}

// Writes the chunk's weights, and stages its state. Returns the extents `before`, with those of the
// chunk.
O8_FN o8_extents o8_update_chunk(const o8_rule_spec *rule, const o8_operands &operands,
                                 o8_position position, const o8_fetched_chunk &fetched,
                                 const o8_decoders &decoders, o8_dither dither, o8_pending &pending,
                                 o8_extents before, int &left_out) {
    o8_element elements[O8_PACK];
    o8_extents extents = before;
    o8_watch watch = o8_watch_beside(operands.formats, before);
    o8_read_chunk(elements, &fetched, &operands, &decoders, position);
    float direction[O8_PACK];
    float weight[O8_PACK];
    bool all_finite = o8_shows_bad_grads(rule) || o8_all_finite(elements);
    o8_update_quickly(rule, &operands, position, elements, &watch, direction, &pending, &extents);
    O8_EACH_VECTOR (i) weight[i] = o8_move(elements[i].weight, direction[i], operands.k);
    bool in_range = !o8_takes_roots(rule) || o8_stayed_in_range(&watch, operands.k[O8_EPS]);

    if (!O8_LIKELY(all_finite & in_range)) {
        // With two chunks, there are no registers to keep what the quick update has decoded.
        if (O8_OWN_CHUNKS > 1) {
            asm volatile("" : : : "memory");
            o8_load_chunk(elements, &operands, &decoders, position);
        } else {
            o8_read_chunk(elements, &fetched, &operands, &decoders, position);
        }
        extents = before;
        left_out +=
            o8_update_carefully(rule, &operands, position, elements, weight, &pending, &extents);
    }
    uint32_t weight_dither[O8_PACK] = {};
    o8_dither_weights(weight_dither, &operands, dither, position, elements);
    o8_store_floats(&operands.weight, position, weight, weight_dither);
    return extents;
}

// `block_keys` is as o8_salt_blocks() gives it. Returns how many elements were left out.
O8_FN int o8_update_blocks(const o8_rule_spec *rule, o8_walk walk, uint32_t block_keys) {
    const o8_operands &operands = walk.operands;
    const o8_formats *formats = &operands.formats;
    int left_out = 0;

    // A team that runs out of blocks stays in the loop, since the whole warp reduces.
    O8_NO_UNROLL
    while (o8_warp_any(walk.length > 0)) {
        const bool takes_part = o8_has_elements(o8_position_in(walk, 0));
        const int64_t first = o8_position_in(walk, 0).at;

        // Start every load of the turn.
        o8_fetched_chunk fetched[O8_OWN_CHUNKS];
        o8_scales stored = O8_ZERO;
        if (takes_part) stored = o8_load_scales(&operands.state, formats, 0);
        O8_EACH_OWN_CHUNK (chunk, position, walk)
            o8_fetch_chunk(&fetched[chunk], &operands, position);
        if (!walk.regular) o8_prefetch_next_block(walk);

        // Update, and write the weights.
        const o8_unpacked_scales old_scales = o8_unpack_scales(formats, stored);
        const o8_decoders decoders = o8_decoders_of(formats, &old_scales);
        const uint32_t key = o8_read_in_group<O8_TEAM>(block_keys, walk.cursor.blocks_left);
        const o8_dither dither = o8_weight_dither_of(&operands, key, first);
        o8_pending pending[O8_OWN_CHUNKS];
        o8_extents extents = o8_empty_extents();
        O8_EACH_OWN_CHUNK (chunk, position, walk)
            extents = o8_update_chunk(rule, operands, position, fetched[chunk], decoders,
                                      o8_dither_after(dither, chunk * O8_TEAM * O8_CHUNK),
                                      pending[chunk], extents, left_out);

        // Choose the block's scales, and write its state.
        o8_scales scales;
        extents = o8_extents_of_team(formats, extents);
        const o8_encoders encoders =
            o8_choose_scales(&scales, formats, &extents, &old_scales, operands.k[O8_EPS]);
        if (takes_part) o8_store_scales(&operands.state, formats, 0, &scales, 0);
        const o8_state_dither state_dither = o8_state_dither_of(&operands, key, first);
        O8_EACH_OWN_CHUNK (chunk, position, walk)
            o8_store_state(&operands.state, formats, position, &pending[chunk], &encoders,
                           o8_state_dither_after(state_dither, chunk * O8_TEAM * O8_CHUNK));
        o8_walk_on(walk);
    }
    return left_out;
}

O8_FN void o8_apply(const o8_tile_launch &launch, o8_rule_spec rule, o8_precisions fixed) {
    const o8_plan &plan = launch.plan;
    const o8_work work = o8_share_of_tile(launch);
    const o8_job &job = plan.jobs[work.job];
    float k[O8_COEFS];
    o8_walk walk;
    if (!plan.decisions[work.job].skip) {
        o8_load_operands(&walk.operands, k, &plan, work.job, &rule, fixed);
        const o8_cursor blocks = o8_blocks_of_team(job, work.first_block);
        uint32_t block_keys = walk.operands.keys.block;
        if (o8_takes_salt(&walk.operands))
            block_keys = o8_salt_blocks(&rule, walk.operands, blocks, job, fixed);
        o8_begin_walk(walk, job, blocks, fixed);
        o8_report_left_out(&plan, &job, o8_update_blocks(&rule, walk, block_keys));
    }
    if (!plan.config.zero_grad) return;

    // Each thread zeroes the gradients that it has read itself.
    o8_load_operands(&walk.operands, k, &plan, work.job, &rule, fixed);
    o8_begin_walk(walk, job, o8_blocks_of_team(job, work.first_block), fixed);
    O8_NO_UNROLL
    for (; walk.length > 0; o8_walk_on(walk))
        O8_EACH_OWN_CHUNK (chunk, position, walk) o8_zero_grad(&walk.operands, position);
}

#endif
