/* Walks over a tensor's blocks, which never cross a row, and over a block's chunks. */
#ifndef O8_PHASES_CURSOR_H
#define O8_PHASES_CURSOR_H

#include "kernels/lanes/lanes.h"
#include "kernels/plan.h"

/* Of one block, for each member of the team. */
enum { O8_OWN_ELEMENTS = O8_BLOCK_SIZE / O8_TEAM, O8_OWN_CHUNKS = O8_OWN_ELEMENTS / O8_CHUNK };

typedef struct o8_cursor {
    int64_t block;
    int64_t at; /* the block's first element */
    int64_t left_in_row, row_length;
    int blocks_left;
} o8_cursor;

/* Over at most `count` blocks from `first` on. */
O8_FN o8_cursor o8_cursor_over(const o8_blocks *state, int64_t first, int count) {
    int64_t per_row = o8_divide_up(state->row_length, O8_BLOCK_SIZE);
    int64_t available = state->rows * per_row - first;
    int64_t row = first / per_row;
    int64_t column = (first - row * per_row) * O8_BLOCK_SIZE;
    o8_cursor cursor = {first, row * state->row_length + column, state->row_length - column,
                        state->row_length, available < count ? (int)available : count};
    return cursor;
}

O8_FN int o8_block_length(const o8_cursor *cursor) {
    return cursor->left_in_row < O8_BLOCK_SIZE ? (int)cursor->left_in_row : O8_BLOCK_SIZE;
}

O8_FN void o8_next_block(o8_cursor *cursor) {
    int length = o8_block_length(cursor);
    cursor->block++;
    cursor->blocks_left--;
    cursor->at += length;
    cursor->left_in_row -= length;
    if (cursor->left_in_row == 0) cursor->left_in_row = cursor->row_length;
}

O8_FN int o8_chunk_offset(int chunk) { return o8_member() * O8_OWN_ELEMENTS + chunk * O8_CHUNK; }

O8_FN o8_place o8_place_of(const o8_cursor *cursor, int chunk, bool regular) {
    int offset = o8_chunk_offset(chunk);
    o8_place place = {cursor->at + offset, o8_block_length(cursor) - offset, regular};
    return place;
}

#define O8_EACH_CHUNK(chunk, cursor)                                                               \
    for (int chunk = 0;                                                                            \
         (chunk) < O8_OWN_CHUNKS && o8_chunk_offset(chunk) < o8_block_length(cursor); (chunk)++)

#endif
