/* The keys of a tile's blocks, with the salt of kernels/phases/salt.h. */
#ifndef O8_CPU_SALT_H
#define O8_CPU_SALT_H

#include "kernels/phases/salt.h"

/* Sets O8_TILE_BLOCKS keys. Only first steps need it, so all kernels of a variant share one. */
typedef void (*o8_salt_fn)(const o8_plan *plan, uint32_t job, int64_t first_block, uint32_t *keys);

O8_FN bool o8_needs_salt_of_tile(const o8_rule_spec *rule, const o8_operands *operands,
                                 const o8_cursor *cursor) {
    if (!o8_is_dithered(&operands->weight)) return false;
    O8_EACH_CHUNK (chunk, cursor)
        if (o8_surely_moves(rule, operands, o8_position_of(cursor, chunk))) return false;
    return true;
}

O8_FN void o8_salt_tile(const o8_plan *plan, uint32_t job, int64_t first_block, uint32_t *keys,
                        o8_rule_spec rule) {
    o8_operands operands;
    o8_f k[O8_COEFS];
    o8_load_operands(&operands, k, plan, job, &rule, o8_any_precisions(O8_STORE_PLAIN));
    o8_hash_factors factors;
    o8_set_hash_factors(&factors);

    const o8_cursor start = o8_cursor_over(&operands.state, first_block, O8_TILE_BLOCKS);
    o8_cursor cursor = start;
    uint32_t of_tile = 0;
    O8_EACH_BLOCK (&cursor) {
        keys[cursor.block - first_block] = o8_hash_block(&operands, &cursor, &factors);
        of_tile += keys[cursor.block - first_block];
    }
    cursor = start;
    O8_EACH_BLOCK (&cursor) {
        uint32_t *key = &keys[cursor.block - first_block];
        *key = o8_salted_block_key(
            &operands, o8_needs_salt_of_tile(&rule, &operands, &cursor) ? of_tile : *key);
    }
}

#endif
