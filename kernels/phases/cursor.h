/* Walks over a tensor's blocks, which never cross a row, and over a block's chunks. */
#ifndef O8_PHASES_CURSOR_H
#define O8_PHASES_CURSOR_H

#include "kernels/lanes/lanes.h"
#include "kernels/plan.h"

/* Of one block, for each member of the team. */
enum { O8_OWN_ELEMENTS = O8_BLOCK_SIZE / O8_TEAM, O8_OWN_CHUNKS = O8_OWN_ELEMENTS / O8_CHUNK };

/* Counts are ints wherever a walk cannot use them up, since 64-bit ones cost a GPU double. */
typedef struct o8_cursor {
    int64_t block;
    int64_t at; /* the block's first element */
    int blocks_left;
    int left_in_row, per_row; /* blocks */
    int last_length;          /* elements in a row's last block */
} o8_cursor;

O8_FN int o8_at_most(int64_t value, int most) { return value < most ? (int)value : most; }

/* Over at most `count` blocks from `first` on. */
O8_FN o8_cursor o8_cursor_over(const o8_blocks *state, int64_t first, int count) {
    int64_t per_row = o8_divide_up(state->row_length, O8_BLOCK_SIZE);
    int64_t row = first / per_row;
    int64_t column = first - row * per_row;
    o8_cursor cursor = {first,
                        row * state->row_length + column * O8_BLOCK_SIZE,
                        o8_at_most(state->rows * per_row - first, count),
                        o8_at_most(per_row - column, INT32_MAX),
                        o8_at_most(per_row, INT32_MAX),
                        (int)(state->row_length - (per_row - 1) * O8_BLOCK_SIZE)};
    return cursor;
}

O8_FN int o8_block_length(const o8_cursor *cursor) {
    return cursor->left_in_row == 1 ? cursor->last_length : O8_BLOCK_SIZE;
}

O8_FN void o8_next_block(o8_cursor *cursor) {
    cursor->block++;
    cursor->blocks_left--;
    cursor->at += (unsigned)o8_block_length(cursor);
    cursor->left_in_row = cursor->left_in_row == 1 ? cursor->per_row : cursor->left_in_row - 1;
}

O8_FN int o8_chunk_offset(int chunk) { return o8_member() * O8_OWN_ELEMENTS + chunk * O8_CHUNK; }

O8_FN o8_place o8_place_of(const o8_cursor *cursor, int chunk, bool regular) {
    int offset = o8_chunk_offset(chunk);
    o8_place place = {cursor->at + offset, o8_block_length(cursor) - offset, regular};
    return place;
}

#define O8_EACH_BLOCK(cursor) for (; (cursor)->blocks_left > 0; o8_next_block(cursor))

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares the name */
#define O8_EACH_CHUNK(chunk, cursor)                                                               \
    for (int chunk = 0;                                                                            \
         (chunk) < O8_OWN_CHUNKS && o8_chunk_offset(chunk) < o8_block_length(cursor); (chunk)++)
/* NOLINTEND(bugprone-macro-parentheses) */

#endif
