/* The apply phase on the CPU: decode, update, write the weight and encode, in one pass over memory.
 * This is the body of every o8_apply_ kernel that kernels/phases/catalog.h names.
 *
 * It goes over each block twice, within the cache. The first loop only reads and computes, and the
 * divider sets its pace. The second, a batch later, writes everything. So few operations wait for a
 * quotient, and a block with a bad gradient can start over. */
#ifndef O8_CPU_APPLY_H
#define O8_CPU_APPLY_H

#include "kernels/cpu/batch.h"
#include "kernels/cpu/salt.h"
#include "kernels/phases/cursor.h"
#include "kernels/phases/update.h"

/* A chunk and a block between the two loops. */
typedef struct o8_waiting_chunk {
    o8_pending state;
    o8_f direction[O8_PACK];
    o8_u weight_dither[O8_PACK];
} o8_waiting_chunk;

typedef struct o8_waiting_block {
    o8_waiting_chunk chunk[O8_OWN_CHUNKS];
    uint32_t key;
    bool has_moved; /* its weights are written already */
} o8_waiting_block;

/* Starts a block over, and writes its weights. It is rare, so all kernels of a variant and storage
 * share one that they call. */
typedef void (*o8_careful_fn)(const o8_plan *plan, uint32_t job, o8_cursor cursor,
                              o8_waiting_block *block, o8_extents *extents, int *left_out);

O8_FN void o8_apply_carefully(const o8_plan *plan, uint32_t job, o8_cursor cursor,
                              o8_waiting_block *block, o8_extents *extents, int *left_out,
                              o8_rule_spec rule, o8_storage storage) {
    o8_operands operands;
    o8_f k[O8_COEFS];
    o8_load_operands(&operands, k, plan, job, &rule, o8_any_precisions(storage));
    const o8_decoders decoders = o8_load_decoders(&operands.state, &operands.formats, cursor.block);
    *extents = o8_empty_extents();
    O8_EACH_CHUNK (chunk, &cursor) {
        const o8_position position = o8_position_of(&cursor, chunk);
        o8_element elements[O8_PACK];
        o8_f weight[O8_PACK];
        o8_u dither[O8_PACK] = O8_ZERO;
        o8_load_chunk(elements, &operands, &decoders, position);
        o8_dither_weights(dither, &operands,
                          o8_weight_dither_of(&operands, block->key, position.at), position,
                          elements);
        *left_out += o8_update_carefully(&rule, &operands, position, elements, weight,
                                         &block->chunk[chunk].state, extents);
        o8_store_floats(&operands.weight, position, weight, dither);
    }
}

/* Runs a statement for each chunk of the cursor's block. Where `apart`, the whole chunks get a loop
 * without tests, and a ragged end gets a copy of its own. */
#define O8_EACH_POSITION(cursor, apart, ...)                                                       \
    do {                                                                                           \
        const unsigned length = (unsigned)o8_block_length(cursor);                                 \
        const unsigned whole = (apart) ? length / O8_CHUNK : 0;                                    \
        unsigned chunk = 0;                                                                        \
        O8_NO_UNROLL                                                                               \
        for (; chunk < whole; chunk++) {                                                           \
            const o8_position position = o8_regular_position_at((cursor)->at + chunk * O8_CHUNK);  \
            __VA_ARGS__;                                                                           \
        }                                                                                          \
        O8_NO_UNROLL                                                                               \
        for (; chunk * O8_CHUNK < length; chunk++) {                                               \
            const unsigned left = (apart) ? length % O8_CHUNK : length - chunk * O8_CHUNK;         \
            const o8_position position =                                                           \
                o8_position_at((cursor)->at + chunk * O8_CHUNK, (int)left);                        \
            __VA_ARGS__;                                                                           \
            if (apart) break;                                                                      \
        }                                                                                          \
    } while (0)

/* The default codec's ratio is Adam's direction, which then needs no room of its own. */
O8_FN bool o8_state_is_direction(const o8_rule_spec *rule, const o8_formats *formats) {
    return rule->follows_mean && formats->state[1].form == O8_AS_RATIO;
}

O8_FN int o8_batch_of(const o8_formats *formats) {
    return o8_scaled_states(formats) ? O8_BATCH : 1;
}

/* The two loops share the prefetching, so that memory is never idle. */
O8_FN void o8_prefetch_for_first_loop(const o8_operands *operands, o8_position position) {
    const o8_formats *formats = &operands->formats;
    o8_prefetch_chunk(operands->grad.data, o8_float_width(&operands->grad), position.at, 0);
    O8_EACH_STATE(formats->count,
                  o8_prefetch_chunk(operands->state.values[s],
                                    o8_code_width(formats->state[s].code), position.at, 0));
}

O8_FN void o8_prefetch_for_second_loop(const o8_operands *operands, o8_position position) {
    const o8_floats *weight = &operands->weight;
    const int lag = o8_batch_of(&operands->formats) * O8_BLOCK_SIZE;
    const int extra_width = o8_extra_width(weight->rounding);
    o8_prefetch_chunk(weight->data, o8_float_width(weight), position.at, lag);
    if (extra_width) o8_prefetch_chunk(weight->extra, extra_width, position.at, lag);
}

O8_FN int o8_chunk_length(o8_position position) {
    return o8_is_whole(position) ? O8_CHUNK : position.left;
}

/* False if a gradient is known to be bad. Moves the weights' dither on. */
O8_FN bool o8_compute_chunk(const o8_rule_spec *rule, const o8_operands *operands,
                            o8_position position, const o8_decoders *decoders, o8_dither *dither,
                            o8_waiting_chunk *chunk, o8_extents *extents) {
    o8_element elements[O8_PACK];
    o8_f unused[O8_PACK];
    o8_prefetch_for_first_loop(operands, position);
    o8_load_chunk(elements, operands, decoders, o8_without_prefetch(position));
    o8_dither_weights(chunk->weight_dither, operands, *dither, position, elements);
    *dither = o8_dither_after(*dither, o8_chunk_length(position));
    bool all_finite = o8_shows_bad_grads(rule) || o8_all_finite(elements);
    o8_update_quickly(rule, operands, position, elements, NULL,
                      o8_state_is_direction(rule, &operands->formats) ? unused : chunk->direction,
                      &chunk->state, extents);
    return all_finite;
}

/* The first loop. False if the block needs the careful update. */
O8_FN bool o8_compute_block(const o8_rule_spec *rule, const o8_operands *operands, bool specialized,
                            const o8_cursor *cursor, o8_decoders decoders, o8_waiting_block *block,
                            o8_extents *extents) {
    o8_dither dither = o8_weight_dither_of(operands, block->key, cursor->at);
    o8_extents own = o8_empty_extents();
    bool all_finite = true;
    O8_EACH_POSITION(cursor, specialized,
                     all_finite &= o8_compute_chunk(rule, operands, position, &decoders, &dither,
                                                    &block->chunk[chunk], &own));
    O8_EACH_STATE(o8_scaled_states(&operands->formats), extents->state[s] = own.state[s]);
    o8_mask overflowed = o8_less_u(o8_splat_u(O8_INFINITY_BITS - 1), own.state[0].absmax);
    return all_finite && !(o8_takes_roots(rule) && o8_any_lane(overflowed));
}

/* Where the second loop has got to. The dither is that of its next chunk. */
typedef struct o8_writer {
    o8_state_dither state_dither;
    o8_cursor cursor;
    bool zero_grad;
} o8_writer;

O8_FN void o8_write_chunk(const o8_rule_spec *rule, const o8_operands *operands, o8_writer *writer,
                          const o8_waiting_block *block, unsigned chunk, o8_position position,
                          const o8_encoders *encoders) {
    const o8_pending *pending = &block->chunk[chunk].state;
    o8_prefetch_for_second_loop(operands, position);
    if (O8_LIKELY(!block->has_moved)) {
        o8_f weight[O8_PACK];
        o8_load_floats(weight, &operands->weight, o8_without_prefetch(position));
        O8_EACH_VECTOR (i)
            weight[i] = o8_move(weight[i],
                                o8_state_is_direction(rule, &operands->formats)
                                    ? o8_from_bits(pending->number[1][i])
                                    : block->chunk[chunk].direction[i],
                                operands->k);
        o8_store_floats(&operands->weight, position, weight, block->chunk[chunk].weight_dither);
    }
    o8_store_state(&operands->state, &operands->formats, position, pending, encoders,
                   writer->state_dither);
    if (writer->zero_grad) o8_zero_grad(operands, position);
    writer->state_dither = o8_state_dither_after(writer->state_dither, o8_chunk_length(position));
}

O8_FN void o8_apply(const o8_plan *plan, uint32_t job, int64_t first_block, int block_count,
                    o8_rule_spec rule, o8_precisions fixed, o8_careful_fn careful,
                    o8_salt_fn salt) {
    o8_operands operands;
    o8_f k[O8_COEFS];
    o8_load_operands(&operands, k, plan, job, &rule, fixed);
    const o8_blocks *state = &operands.state;
    const o8_formats *formats = &operands.formats;
    o8_cursor cursor = o8_cursor_over(state, first_block, block_count);
    o8_writer writer = {o8_state_dither_of(&operands, 0, cursor.at), cursor,
                        plan->config.zero_grad};
    const bool salted = o8_takes_salt(&operands);
    o8_tile_salt tile;
    tile.sum = tile.hashed = 0;

    const int batch = o8_batch_of(formats);
    o8_waiting_block blocks[O8_BATCH];
    o8_extents extents[O8_BATCH];
    o8_scales scales = O8_ZERO;
    o8_encoders encoders = O8_ZERO;
    int left_out = 0;
    for (int waiting = 0; waiting > 0 || cursor.blocks_left > 0;) {
        const int count = o8_at_most(cursor.blocks_left, batch);
        if (salted && count > 0 && cursor.block % O8_SALT_BLOCKS == 0)
            salt(plan, job, cursor, &tile);
        const o8_unpacked_scales old_scales =
            o8_unpack_scales(formats, o8_load_batch_scales(state, formats, cursor.block, count));
        const o8_decoders decoders = o8_decoders_of(formats, &old_scales);

        /* Each block of this batch takes the room of one of the batch before. */
        O8_NO_UNROLL
        for (int lane = 0; lane < batch; lane++) {
            o8_waiting_block *block = &blocks[lane];
            if (lane < waiting) {
                const o8_encoders of_block = o8_broadcast_encoders(&encoders, lane);
                o8_store_scales(state, formats, writer.cursor.block, &scales, lane);
                writer.state_dither.white = o8_white_of(block->key);
                O8_EACH_POSITION(
                    &writer.cursor, fixed.is_specialized,
                    o8_write_chunk(&rule, &operands, &writer, block, chunk, position, &of_block));
                o8_next_block(&writer.cursor);
            }
            if (lane >= count) {
                extents[lane] = o8_empty_extents();
                continue;
            }
            block->key = salted ? tile.key[cursor.block % O8_TILE_BLOCKS] : operands.keys.block;
            block->has_moved =
                !o8_compute_block(&rule, &operands, fixed.is_specialized, &cursor,
                                  o8_broadcast_decoders(&decoders, lane), block, &extents[lane]);
            if (!O8_LIKELY(!block->has_moved))
                careful(plan, job, cursor, block, &extents[lane], &left_out);
            o8_next_block(&cursor);
        }
        const o8_extents of_each = o8_extents_of_each(formats, extents);
        encoders = o8_choose_scales(&scales, formats, &of_each, &old_scales, k[O8_EPS]);
        waiting = count;
    }
    o8_report_left_out(plan, &plan->jobs[job], left_out);
}

#endif
