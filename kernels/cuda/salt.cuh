// The keys of a tile's blocks, with the salt of kernels/phases/salt.h. Four threads stand for each
// block, and the whole thread block takes part.
#ifndef O8_CUDA_SALT_CUH
#define O8_CUDA_SALT_CUH

#include "kernels/cuda/layout.cuh"
#include "kernels/phases/salt.h"

enum { O8_QUAD = O8_WARP_SIZE / O8_WARP_BLOCKS };

// Known to be 0 in a specialized kernel.
O8_FN uint32_t o8_misalignment_at(const o8_cursor &cursor, const o8_job &job, o8_precisions fixed) {
    return fixed.is_specialized ? 0 : (uint32_t)cursor.at + job.misalignment;
}

// The cursor's block is that of the thread's quad.
O8_FN bool o8_needs_salt_of_tile(const o8_rule_spec *rule, const o8_operands &operands,
                                 const o8_cursor &cursor, uint32_t misalignment) {
    if (!o8_is_dithered(&operands.weight)) return false;
    const int length = cursor.blocks_left > 0 ? o8_block_length(&cursor) : 0;
    bool moves = false;
    O8_NO_UNROLL
    for (int at = threadIdx.x % O8_QUAD * O8_CHUNK;; at += O8_QUAD * O8_CHUNK) {
        const o8_position position = o8_rotated_position(cursor.at, length, at, misalignment);
        const bool looks = !moves && at < O8_BLOCK_SIZE && o8_has_elements(position);
        if (!o8_warp_any(looks)) return !moves;
        if (looks) moves = o8_surely_moves(rule, &operands, position);
        moves = o8_sum_in_group<O8_QUAD>(moves) > 0;
    }
}

O8_FN uint32_t o8_sum_over_tile(uint32_t of_quad) {
    __shared__ uint32_t of_warp[O8_WARPS];
    const uint32_t own = o8_sum_in_group<O8_WARP_SIZE>(threadIdx.x % O8_QUAD ? 0 : of_quad);
    if (threadIdx.x % O8_WARP_SIZE == 0) of_warp[threadIdx.x / O8_WARP_SIZE] = own;
    __syncthreads();
    uint32_t sum = 0;
    for (uint32_t part : of_warp) sum += part;
    return sum;
}

// `cursor` is over the team's blocks. Thread n of the team gets the key of the block that is in
// hand when n are left.
O8_FN uint32_t o8_salt_blocks(const o8_rule_spec *rule, const o8_operands &operands,
                              o8_cursor cursor, const o8_job &job, o8_precisions fixed) {
    const int quad = o8_thread_in_team() / O8_QUAD;
    const int count = cursor.blocks_left;
    o8_cursor own = cursor;
    O8_NO_UNROLL
    for (int block = 0; block < quad; block++) o8_next_block(&own);

    // The hashes below wait for one block after the other, which are then in L2.
    const o8_floats weight = o8_leading_floats(&operands.weight);
    const int quarter = threadIdx.x % O8_QUAD * (O8_BLOCK_SIZE / O8_QUAD);
    if (own.blocks_left > 0 && quarter < o8_block_length(&own))
        o8_prefetch(weight.data, o8_float_width(&weight), own.at + quarter);
    const bool needs_tile =
        o8_needs_salt_of_tile(rule, operands, own, o8_misalignment_at(own, job, fixed));

    uint32_t of_block = 0;
    O8_NO_UNROLL
    for (int block = 0; block < O8_TEAM / O8_QUAD; block++, o8_next_block(&cursor)) {
        const uint32_t hash =
            o8_hash_block(&operands, &cursor, o8_misalignment_at(cursor, job, fixed));
        if (block == quad) of_block = hash;
    }
    const uint32_t of_tile = o8_sum_over_tile(of_block);
    const uint32_t key = o8_salted_block_key(&operands, needs_tile ? of_tile : of_block);
    return o8_read_in_group<O8_TEAM>(key, (count - o8_thread_in_team()) * O8_QUAD);
}

#endif
