/* The keys of a tile's blocks, with the salt of kernels/phases/salt.h. They are worked out a few
 * blocks ahead of the update, where its prefetching has already brought the memory in. */
#ifndef O8_CPU_SALT_H
#define O8_CPU_SALT_H

#include "kernels/phases/salt.h"

enum { O8_SALT_BLOCKS = 8 };

typedef struct o8_tile_salt {
    uint32_t key[O8_TILE_BLOCKS];
    uint32_t hash[O8_TILE_BLOCKS];
    uint32_t sum; /* of the hashes so far */
    int hashed;   /* each block is, before its weights are written */
} o8_tile_salt;

/* Sets the keys of the next O8_SALT_BLOCKS. Only first steps need it, so all kernels of a variant
 * share one. */
typedef void (*o8_salt_fn)(const o8_plan *plan, uint32_t job, o8_cursor cursor, o8_tile_salt *tile);

O8_FN bool o8_needs_salt_of_tile(const o8_rule_spec *rule, const o8_operands *operands,
                                 const o8_cursor *cursor) {
    if (!o8_is_dithered(&operands->weight)) return false;
    O8_EACH_CHUNK (chunk, cursor)
        if (o8_surely_moves(rule, operands, o8_without_prefetch(o8_position_of(cursor, chunk))))
            return false;
    return true;
}

/* From the cursor's block to the tile's block `end`. */
O8_FN void o8_hash_up_to(const o8_operands *operands, o8_cursor cursor, int end,
                         o8_tile_salt *tile) {
    for (int at = (int)(cursor.block % O8_TILE_BLOCKS); at < end && cursor.blocks_left > 0;
         at++, o8_next_block(&cursor)) {
        if (at < tile->hashed) continue;
        tile->sum += tile->hash[at] = o8_hash_block(operands, &cursor, 0);
        tile->hashed++;
    }
}

O8_FN void o8_salt_blocks_as(const o8_plan *plan, uint32_t job, o8_cursor cursor,
                             o8_tile_salt *tile, o8_rule_spec rule, o8_precisions fixed) {
    o8_operands operands;
    o8_f k[O8_COEFS];
    o8_load_operands(&operands, k, plan, job, &rule, fixed);
    const int first = (int)(cursor.block % O8_TILE_BLOCKS);
    if (first == 0) tile->sum = tile->hashed = 0;

    unsigned need_tile = 0;
    o8_cursor ahead = cursor;
    for (int i = 0; i < O8_SALT_BLOCKS && ahead.blocks_left > 0; i++, o8_next_block(&ahead))
        need_tile |= (unsigned)o8_needs_salt_of_tile(&rule, &operands, &ahead) << i;
    o8_hash_up_to(&operands, cursor, need_tile ? O8_TILE_BLOCKS : first + O8_SALT_BLOCKS, tile);
    for (int i = 0; i < O8_SALT_BLOCKS && first + i < tile->hashed; i++)
        tile->key[first + i] =
            o8_salted_block_key(&operands, need_tile >> i & 1 ? tile->sum : tile->hash[first + i]);
}

O8_FN void o8_salt_blocks(const o8_plan *plan, uint32_t job, o8_cursor cursor, o8_tile_salt *tile,
                          o8_rule_spec rule) {
    const o8_job *of = &plan->jobs[job];
    const o8_precisions usual = O8_FIXED_PRECISIONS(PLAIN, BF16, BF16, STOCHASTIC);
    if (of->weight.dtype == usual.weight && of->grad_dtype == usual.grad &&
        of->weight.rounding == usual.rounding)
        o8_salt_blocks_as(plan, job, cursor, tile, rule, usual);
    else
        o8_salt_blocks_as(plan, job, cursor, tile, rule, o8_any_precisions(O8_STORE_PLAIN));
}

#endif
