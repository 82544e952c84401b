/* Walks over a tensor's blocks, which never cross a row, and over a block's chunks. */
#ifndef O8_PHASES_CURSOR_H
#define O8_PHASES_CURSOR_H

#include "kernels/plan.h"
#include "simd/lanes.h"

/* Of one block, for each member of the team. */
enum { O8_OWN_ELEMENTS = O8_BLOCK_SIZE / O8_TEAM, O8_OWN_CHUNKS = O8_OWN_ELEMENTS / O8_CHUNK };

/* Counts are ints wherever a walk cannot use them up, since 64-bit ones cost a GPU double. */
typedef struct o8_cursor {
    int64_t block;
    int64_t at; /* the block's first element */
    int blocks_left;
    int left_in_row, row_length; /* elements */
} o8_cursor;

O8_FN int o8_at_most(int64_t value, int most) { return value < most ? (int)value : most; }

/* Over at most `count` blocks from `first` on. Past the end, none are left. */
O8_FN o8_cursor o8_cursor_over(const o8_blocks *state, int64_t first, int count) {
    int64_t per_row = o8_block_count(1, state->row_length);
    int64_t row = (int64_t)((uint64_t)first / (uint64_t)per_row);
    int64_t column = (first - row * per_row) * O8_BLOCK_SIZE;
    o8_cursor cursor = {first, row * state->row_length + column,
                        o8_at_most(state->rows * per_row - first, count),
                        o8_at_most(state->row_length - column, INT32_MAX),
                        o8_at_most(state->row_length, INT32_MAX)};
    return cursor;
}

O8_FN int o8_block_length(const o8_cursor *cursor) {
    return cursor->left_in_row < O8_BLOCK_SIZE ? cursor->left_in_row : O8_BLOCK_SIZE;
}

O8_FN void o8_pass_block(o8_cursor *cursor, int length) {
    cursor->block++;
    cursor->blocks_left--;
    cursor->at += (unsigned)length;
    cursor->left_in_row -= length;
    if (cursor->left_in_row == 0) cursor->left_in_row = cursor->row_length;
}

O8_FN void o8_next_block(o8_cursor *cursor) { o8_pass_block(cursor, o8_block_length(cursor)); }

/* Neighbouring members have neighbouring chunks. */
O8_FN int o8_chunk_offset(int chunk) { return (chunk * O8_TEAM + o8_thread_in_team()) * O8_CHUNK; }

O8_FN o8_position o8_position_of(const o8_cursor *cursor, int chunk) {
    int offset = o8_chunk_offset(chunk);
    return o8_position_at(cursor->at + offset, o8_block_length(cursor) - offset);
}

#define O8_EACH_BLOCK(cursor) for (; (cursor)->blocks_left > 0; o8_next_block(cursor))

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares the name */
#define O8_EACH_CHUNK(chunk, cursor)                                                               \
    for (int chunk = 0;                                                                            \
         (chunk) < O8_OWN_CHUNKS && o8_chunk_offset(chunk) < o8_block_length(cursor); (chunk)++)
/* NOLINTEND(bugprone-macro-parentheses) */

#endif
