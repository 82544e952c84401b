/* Reads and writes a block of all of a tensor's state arrays. */
#ifndef O8_PHASES_STATE_H
#define O8_PHASES_STATE_H

#include "kernels/phases/cursor.h"
#include "quant/codec.h"

typedef struct o8_block_scales {
    uint32_t word[O8_MAX_STATES];
} o8_block_scales;

O8_FN o8_block_scales o8_load_scales(const o8_blocks *state, const o8_formats *formats,
                                     int64_t block) {
    o8_block_scales scales = O8_ZERO;
    int words = o8_scale_words(formats);
    if (words) o8_assume_global(state->scales);
    O8_EACH_STATE (s, words) scales.word[s] = state->scales[block * words + s];
    return scales;
}

O8_FN o8_scale o8_scale_of(const o8_block_scales *scales, o8_format format, int s) {
    o8_scale scale = {scales->word[s], 0};
    if (format.code == O8_CODE_RANGE)
        scale.step = (scales->word[O8_RANGE_STEP_WORD] & 0xffffU) * 16;
    else if (format.code != O8_CODE_DYNAMIC && s == O8_RANGE_STEP_WORD)
        scale.top &= 0xffff0000U;
    return scale;
}

/* value[i][s] is state s of the chunk's vector i. */
O8_FN void o8_load_state(o8_f value[O8_PACK][O8_MAX_STATES], const o8_blocks *state,
                         const o8_formats *formats, const o8_block_scales *scales, o8_f ratio_eps,
                         o8_place place) {
    o8_u code[O8_MAX_STATES][O8_PACK] = O8_ZERO;
    O8_EACH_STATE (s, formats->count) {
        o8_staging staging;
        int width = o8_code_width(formats->state[s].code);
        o8_unpack(code[s], o8_fetch(&staging, state->values[s], width, place), width);
    }
    O8_EACH_VECTOR (i) {
        o8_f number[O8_MAX_STATES] = O8_ZERO;
        O8_EACH_STATE (s, formats->count) {
            o8_format format = formats->state[s];
            number[s] = o8_decode(format, code[s][i], o8_scale_of(scales, format, s));
        }
        o8_to_values(formats, number, ratio_eps, value[i]);
    }
}

/* A block's new numbers, which wait here until its scales are known. */
typedef struct o8_pending {
    o8_f number[O8_OWN_CHUNKS][O8_MAX_STATES][O8_PACK];
} o8_pending;

typedef struct o8_extents {
    o8_extent state[O8_MAX_STATES];
} o8_extents;

O8_FN o8_extents o8_empty_extents(void) {
    o8_extents extents = {{o8_empty_extent(), o8_empty_extent(), o8_empty_extent()}};
    return extents;
}

O8_FN void o8_store_codes(const o8_blocks *state, int s, o8_format format, o8_place place,
                          const o8_f *number, o8_scale scale, float gain, o8_dither *dither) {
    o8_u code[O8_PACK];
    // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): the same loops have filled `number`
    O8_EACH_VECTOR (i) code[i] = o8_encode(format, number[i], scale, gain, o8_dither_next(dither));
    o8_store(state->values[s], o8_code_width(format.code), place, code);
}

/* Takes a chunk's new numbers. Those that need no scale are stored at once. */
O8_FN void o8_hand_in(o8_pending *pending, o8_extents *extents, const o8_blocks *state,
                      const o8_formats *formats, int chunk, o8_place place,
                      o8_f number[O8_PACK][O8_MAX_STATES]) {
    O8_EACH_STATE (s, formats->count) {
        o8_format format = formats->state[s];
        o8_f column[O8_PACK];
        O8_EACH_VECTOR (i) column[i] = number[i][s];
        if (format.code == O8_CODE_FLOAT) {
            o8_scale none = {0, 0};
            o8_dither unused = o8_no_dither(0);
            o8_store_codes(state, s, format, place, column, none, 0, &unused);
            continue;
        }
        O8_EACH_VECTOR (i) {
            o8_extend(&extents->state[s], format, column[i]);
            pending->number[chunk][s][i] = column[i];
        }
    }
}

typedef struct o8_block_bounds {
    o8_bounds state[O8_MAX_STATES];
} o8_block_bounds;

/* The whole team calls it. */
O8_FN o8_block_bounds o8_bound_block(const o8_formats *formats, const o8_extents *extents) {
    o8_block_bounds bounds = O8_ZERO;
    O8_EACH_STATE (s, o8_scale_words(formats) ? formats->count : 0)
        bounds.state[s] = o8_bounds_of(formats->state[s], extents->state[s]);
    return bounds;
}

typedef struct o8_encoders {
    o8_scale scale[O8_MAX_STATES];
    float gain[O8_MAX_STATES];
} o8_encoders;

/* Chooses the block's scales and stores them. `before_step` is NULL outside a step. */
O8_FN o8_encoders o8_settle_scales(const o8_blocks *state, const o8_formats *formats, int64_t block,
                                   const o8_block_bounds *bounds,
                                   const o8_block_scales *before_step) {
    o8_encoders encoders = O8_ZERO;
    o8_block_scales scales = O8_ZERO;
    int words = o8_scale_words(formats);
    O8_EACH_STATE (s, words ? formats->count : 0) {
        o8_scale old = o8_scale_of(before_step ? before_step : &scales, formats->state[s], s);
        encoders.scale[s] =
            o8_choose_scale(formats->state[s], bounds->state[s], before_step ? &old : NULL);
        encoders.gain[s] = o8_encoding_gain(formats->state[s], encoders.scale[s]);
        scales.word[s] |= encoders.scale[s].top;
        scales.word[O8_RANGE_STEP_WORD] |= encoders.scale[s].step / 16;
    }
    if (o8_member() == 0) {
        O8_EACH_STATE (s, words) state->scales[block * words + s] = scales.word[s];
    }
    return encoders;
}

/* Which dither a tensor's state gets. */
typedef struct o8_dithering {
    bool on;
    uint32_t phase[O8_MAX_STATES];
    int64_t first_index;
} o8_dithering;

O8_FN void o8_encode_block(const o8_blocks *state, const o8_formats *formats,
                           const o8_cursor *cursor, const o8_pending *pending,
                           const o8_encoders *encoders, const o8_dithering *dithering,
                           bool regular) {
    if (!o8_scale_words(formats)) return;
    int64_t index = dithering->first_index + cursor->at + o8_chunk_offset(0);
    o8_dither dither[O8_MAX_STATES];
    O8_EACH_STATE (s, O8_MAX_STATES)
        dither[s] = dithering->on
                        ? o8_dither_from(s, dithering->phase[s], index, O8_DITHER_PLUS_128)
                        : o8_no_dither(O8_DITHER_PLUS_128);
    O8_EACH_CHUNK (chunk, cursor) {
        O8_EACH_STATE (s, formats->count)
            o8_store_codes(state, s, formats->state[s], o8_place_of(cursor, chunk, regular),
                           pending->number[chunk][s], encoders->scale[s], encoders->gain[s],
                           &dither[s]);
    }
}

#endif
