/* The scales of all of a block's state arrays: their stored words, and what follows from them. */
#ifndef O8_PHASES_SCALES_H
#define O8_PHASES_SCALES_H

#include "kernels/plan.h"
#include "quant/codec.h"

typedef struct o8_scales {
    o8_u word[O8_MAX_STATES];
} o8_scales;

typedef struct o8_unpacked_scales {
    o8_scale state[O8_MAX_STATES];
} o8_unpacked_scales;

typedef struct o8_extents {
    o8_extent state[O8_MAX_STATES];
} o8_extents;

typedef struct o8_decoders {
    o8_decoder state[O8_MAX_STATES];
} o8_decoders;

typedef struct o8_encoders {
    o8_encoder state[O8_MAX_STATES];
} o8_encoders;

O8_FN uint32_t *o8_stored_scales(const o8_blocks *state, const o8_formats *formats, int64_t block) {
    if (!o8_scale_words(formats)) return NULL;
    uint32_t *stored = state->scales + block * o8_scale_words(formats);
    o8_assume_global(stored);
    return stored;
}

/* One block's, in all lanes. */
O8_FN o8_scales o8_load_scales(const o8_blocks *state, const o8_formats *formats, int64_t block) {
    o8_scales scales = O8_ZERO;
    int words = o8_scale_words(formats);
    const uint32_t *stored = o8_stored_scales(state, formats, block);
    O8_EACH_STATE(words, scales.word[s] = o8_splat_u(stored[s]));
    return scales;
}

/* From lane `lane`. No member can still be reading the old ones, since the new ones depend on what
 * each has decoded. */
O8_FN void o8_store_scales(const o8_blocks *state, const o8_formats *formats, int64_t block,
                           const o8_scales *scales, int lane) {
    int words = o8_scale_words(formats);
    uint32_t *stored = o8_stored_scales(state, formats, block);
    if (o8_thread_in_team() == 0) O8_EACH_STATE(words, stored[s] = o8_lane(&scales->word[s], lane));
}

O8_FN o8_scale o8_scale_of(const o8_scales *scales, o8_format format, int s) {
    o8_scale scale = {scales->word[s], o8_splat_u(0)};
    if (o8_traits[format.code].has_step) scale.step = o8_unpack_step(scales->word[O8_STEP_WORD]);
    if (o8_traits[format.code].top_bits == 16 && s == O8_STEP_WORD) scale.top &= 0xffff0000U;
    return scale;
}

O8_FN o8_unpacked_scales o8_unpack_scales(const o8_formats *formats, o8_scales scales) {
    o8_unpacked_scales unpacked = O8_ZERO;
    O8_EACH_STATE(o8_scaled_states(formats),
                  unpacked.state[s] = o8_scale_of(&scales, formats->state[s], s));
    return unpacked;
}

O8_FN o8_decoders o8_decoders_of(const o8_formats *formats, const o8_unpacked_scales *scales) {
    o8_decoders decoders = O8_ZERO;
    O8_EACH_STATE(o8_scaled_states(formats),
                  decoders.state[s] = o8_decoder_of(formats->state[s], scales->state[s]));
    return decoders;
}

O8_FN o8_decoders o8_load_decoders(const o8_blocks *state, const o8_formats *formats,
                                   int64_t block) {
    const o8_unpacked_scales scales =
        o8_unpack_scales(formats, o8_load_scales(state, formats, block));
    return o8_decoders_of(formats, &scales);
}

O8_FN o8_extents o8_empty_extents(void) {
    o8_extents extents = {{o8_empty_extent(), o8_empty_extent(), o8_empty_extent()}};
    return extents;
}

O8_FN o8_extent o8_extent_of_team(o8_format format, o8_extent own) {
    own.absmax = o8_splat_u(o8_team_max(o8_max_lane(own.absmax)));
    if (o8_traits[format.code].uses_least)
        own.least_key = o8_splat_u(o8_team_min(o8_min_lane(own.least_key)));
    return own;
}

/* Over all lanes of all members. The whole team calls it, and all lanes get the result. */
O8_FN o8_extents o8_extents_of_team(const o8_formats *formats, o8_extents own) {
    O8_EACH_STATE(o8_scaled_states(formats),
                  own.state[s] = o8_extent_of_team(formats->state[s], own.state[s]));
    return own;
}

O8_FN o8_encoder o8_choose_scale_of_state(o8_scales *scales, int s, o8_format format,
                                          o8_extent extent, const o8_unpacked_scales *before_step,
                                          o8_f eps) {
    o8_scale scale =
        o8_choose_scale(format, extent, before_step ? &before_step->state[s] : NULL, eps);
    scales->word[s] |= scale.top;
    if (o8_traits[format.code].has_step) scales->word[O8_STEP_WORD] |= o8_pack_step(scale.step);
    return o8_encoder_of(format, scale);
}

/* Chooses `scales` for the extents of a whole block. `before_step` is NULL outside a step. */
O8_FN o8_encoders o8_choose_scales(o8_scales *scales, const o8_formats *formats,
                                   const o8_extents *extents, const o8_unpacked_scales *before_step,
                                   o8_f eps) {
    o8_encoders encoders = O8_ZERO;
    O8_EACH_STATE(O8_MAX_STATES, scales->word[s] = o8_splat_u(0));
    O8_EACH_STATE(o8_scaled_states(formats),
                  encoders.state[s] = o8_choose_scale_of_state(
                      scales, s, formats->state[s], extents->state[s], before_step, eps));
    return encoders;
}

#endif
