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
    if (!words) return scales;
    const uint32_t *stored = o8_fetch_scales(state->scales + block * words);
    O8_EACH_STATE(words, scales.word[s] = stored[s]);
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

O8_FN void o8_load_numbers(o8_f *number, const void *array, o8_format format, o8_scale scale,
                           o8_place place) {
    o8_staging staging;
    o8_u code[O8_PACK];
    int width = o8_code_width(format.code);
    o8_unpack(code, o8_fetch(&staging, array, width, place), width);
    O8_EACH_VECTOR (i) number[i] = o8_decode(format, code[i], scale);
}

/* value[i][s] is state s of the chunk's vector i. */
O8_FN void o8_load_state(o8_f value[O8_PACK][O8_MAX_STATES], const o8_blocks *state,
                         const o8_formats *formats, const o8_block_scales *scales, o8_f ratio_eps,
                         o8_place place) {
    const o8_format *format = formats->state;
    o8_f number[O8_MAX_STATES][O8_PACK] = O8_ZERO;
    O8_EACH_STATE(formats->count, o8_load_numbers(number[s], state->values[s], format[s],
                                                  o8_scale_of(scales, format[s], s), place));
    O8_EACH_VECTOR (i)
        O8_EACH_STATE(formats->count,
                      value[i][s] = o8_value_of(format[s], number[s][i], number[0][i], ratio_eps));
}

/* A block's new numbers, which wait here until its scales are known. */
typedef struct o8_pending {
    o8_u number[O8_OWN_CHUNKS][O8_MAX_STATES][O8_PACK];
} o8_pending;

typedef struct o8_extents {
    o8_extent state[O8_MAX_STATES];
} o8_extents;

O8_FN o8_extents o8_empty_extents(void) {
    o8_extents extents = {{o8_empty_extent(), o8_empty_extent(), o8_empty_extent()}};
    return extents;
}

O8_FN void o8_store_plain(void *array, o8_place place, o8_f number[O8_PACK][O8_MAX_STATES], int s) {
    o8_u bits[O8_PACK];
    O8_EACH_VECTOR (i) bits[i] = o8_bits(o8_flush(number[i][s]));
    o8_store(array, 4, place, bits);
}

/* Takes a chunk's new numbers. Those that need no scale are stored at once. */
O8_FN void o8_hand_in(o8_pending *pending, o8_extents *extents, const o8_blocks *state,
                      const o8_formats *formats, int chunk, o8_place place,
                      o8_f number[O8_PACK][O8_MAX_STATES]) {
    if (!o8_scaled_states(formats)) {
        O8_EACH_STATE(formats->count, o8_store_plain(state->values[s], place, number, s));
        return;
    }
    O8_EACH_VECTOR (i)
        O8_EACH_STATE(formats->count, pending->number[chunk][s][i] = o8_extend(
                                          &extents->state[s], formats->state[s], number[i][s]));
}

typedef struct o8_block_bounds {
    o8_bounds state[O8_MAX_STATES];
} o8_block_bounds;

/* The whole team calls it. */
O8_FN o8_block_bounds o8_bound_block(const o8_formats *formats, const o8_extents *extents) {
    o8_block_bounds bounds = O8_ZERO;
    O8_EACH_STATE(o8_scaled_states(formats),
                  bounds.state[s] = o8_bounds_of(formats->state[s], extents->state[s]));
    return bounds;
}

typedef struct o8_encoders {
    o8_encoder state[O8_MAX_STATES];
} o8_encoders;

O8_FN o8_encoder o8_settle_scale(o8_block_scales *scales, int s, o8_format format, o8_bounds bounds,
                                 const o8_block_scales *before_step) {
    o8_scale old = o8_scale_of(before_step ? before_step : scales, format, s);
    o8_scale scale = o8_choose_scale(format, bounds, before_step ? &old : NULL);
    scales->word[s] |= scale.top;
    scales->word[O8_RANGE_STEP_WORD] |= scale.step / 16;
    o8_encoder encoder = {scale, o8_encoding_gain(format, scale)};
    return encoder;
}

/* Chooses the block's scales and stores them. `before_step` is NULL outside a step. */
O8_FN o8_encoders o8_settle_scales(const o8_blocks *state, const o8_formats *formats, int64_t block,
                                   const o8_block_bounds *bounds,
                                   const o8_block_scales *before_step) {
    o8_encoders encoders = O8_ZERO;
    o8_block_scales scales = O8_ZERO;
    int words = o8_scale_words(formats);
    O8_EACH_STATE(o8_scaled_states(formats),
                  encoders.state[s] = o8_settle_scale(&scales, s, formats->state[s],
                                                      bounds->state[s], before_step));
    /* No member can still be reading the old scales: the bounds depend on what each decoded. */
    if (o8_member() == 0) O8_EACH_STATE(words, state->scales[block * words + s] = scales.word[s]);
    return encoders;
}

/* Which dither a tensor's state gets. It is on in steps, and only there. */
typedef struct o8_dithering {
    bool on;
    uint32_t phase[O8_MAX_STATES];
    int64_t first_index;
} o8_dithering;

O8_FN void o8_store_codes(void *array, o8_format format, o8_place place, const o8_u *number,
                          o8_encoder encoder, bool in_step, o8_dither *dither) {
    o8_u code[O8_PACK];
    O8_EACH_VECTOR (i) {
        // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): the same loops have filled `number`
        code[i] = o8_encode(format, number[i], encoder, in_step, o8_dither_next(dither));
    }
    o8_store(array, o8_code_width(format.code), place, code);
}

O8_FN void o8_encode_block(const o8_blocks *state, const o8_formats *formats,
                           const o8_cursor *cursor, const o8_pending *pending,
                           const o8_encoders *encoders, const o8_dithering *dithering,
                           bool regular) {
    if (!o8_scaled_states(formats)) return;
    int64_t index = dithering->first_index + cursor->at + o8_chunk_offset(0);
    o8_dither dither[O8_MAX_STATES];
    O8_EACH_STATE(O8_MAX_STATES, dither[s] = dithering->on
                                                 ? o8_dither_from(s, dithering->phase[s], index,
                                                                  O8_DITHER_PLUS_128)
                                                 : o8_no_dither(O8_DITHER_PLUS_128));
    O8_EACH_CHUNK (chunk, cursor) {
        o8_place place = o8_place_of(cursor, chunk, regular);
        O8_EACH_STATE(formats->count, o8_store_codes(state->values[s], formats->state[s], place,
                                                     pending->number[chunk][s], encoders->state[s],
                                                     dithering->on, &dither[s]));
    }
}

#endif
