/* Loads and stores a chunk of all of a tensor's state arrays. */
#ifndef O8_PHASES_STATE_H
#define O8_PHASES_STATE_H

#include "kernels/phases/scales.h"

typedef struct o8_fetched_state {
    o8_chunk_buffer array[O8_MAX_STATES];
} o8_fetched_state;

O8_FN void o8_fetch_state(o8_fetched_state *fetched, const o8_blocks *state,
                          const o8_formats *formats, o8_position position) {
    O8_EACH_STATE(formats->count, o8_fetch(&fetched->array[s], state->values[s],
                                           o8_code_width(formats->state[s].code), position));
}

O8_FN void o8_read_numbers(o8_f *number, const o8_chunk_buffer *buffer, const void *array,
                           o8_format format, o8_decoder decoder, o8_position position) {
    int width = o8_code_width(format.code);
    o8_u code[O8_PACK];
    o8_unpack(code, o8_fetched_bytes(buffer, array, width, position), width);
    O8_EACH_VECTOR (i) number[i] = o8_decode(format, code[i], decoder);
}

/* value[i][s] is state s of the chunk's vector i. */
O8_FN void o8_read_state(o8_f value[O8_PACK][O8_MAX_STATES], const o8_fetched_state *fetched,
                         const o8_blocks *state, const o8_formats *formats,
                         const o8_decoders *decoders, o8_f ratio_eps, o8_position position) {
    const o8_format *format = formats->state;
    o8_f number[O8_MAX_STATES][O8_PACK] = O8_ZERO;
    O8_EACH_STATE(formats->count, o8_read_numbers(number[s], &fetched->array[s], state->values[s],
                                                  format[s], decoders->state[s], position));
    O8_EACH_VECTOR (i)
        O8_EACH_STATE(formats->count,
                      value[i][s] = o8_value_of(format[s], number[s][i], number[0][i], ratio_eps));
}

/* A chunk's new state, which waits here until the block's scales are known. */
typedef struct o8_pending {
    o8_u number[O8_MAX_STATES][O8_PACK];
} o8_pending;

/* Takes the numbers of the chunk's vector `i`. */
O8_FN void o8_stage_state(o8_pending *pending, o8_extents *extents, const o8_formats *formats,
                          int i, const o8_f *number) {
    O8_EACH_STATE(formats->count, pending->number[s][i] =
                                      o8_extend(&extents->state[s], formats->state[s], number[s]));
}

/* For each state array. Only a step has any. */
typedef struct o8_state_dither {
    bool in_step;
    uint32_t white;
    o8_dither state[O8_MAX_STATES];
} o8_state_dither;

O8_FN o8_state_dither o8_round_state_to_nearest(void) {
    o8_dither none = o8_no_dither(O8_DITHER_PLUS_128);
    o8_state_dither dither = {false, 0, {none, none, none}};
    return dither;
}

O8_FN o8_state_dither o8_state_dither_after(o8_state_dither dither, int elements) {
    O8_EACH_STATE(O8_MAX_STATES, dither.state[s] = o8_dither_after(dither.state[s], elements));
    return dither;
}

O8_FN void o8_store_codes(void *array, o8_format format, o8_position position, const o8_u *number,
                          o8_encoder encoder, const o8_state_dither *dither, int s) {
    o8_u code[O8_PACK];
    O8_EACH_VECTOR (i) {
        // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): the same loops have filled `number`
        code[i] = o8_encode(format, number[i], encoder, dither->in_step,
                            o8_dither_at(dither->state[s], position, i), dither->white);
    }
    o8_store(array, o8_code_width(format.code), position, code);
}

O8_FN void o8_store_state(const o8_blocks *state, const o8_formats *formats, o8_position position,
                          const o8_pending *pending, const o8_encoders *encoders,
                          o8_state_dither dither) {
    O8_EACH_STATE(formats->count,
                  o8_store_codes(state->values[s], formats->state[s], position, pending->number[s],
                                 encoders->state[s], &dither, s));
}

#endif
