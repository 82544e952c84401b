/* The range code, for values >= 0. A positive float's bits are a piecewise-linear logarithm, so
 * codes 1 to 255 are spaced evenly in bits, over the span of the block's positive values. Code 0 is
 * zero, and nothing else rounds to it. */
#ifndef O8_QUANT_RANGE_H
#define O8_QUANT_RANGE_H

#include "quant/dither.h"
#include "quant/scale.h"

#define O8_RANGE_USUAL_SPAN (24U << 23) /* binades; smaller values round up, unless they matter */

#define O8_LARGEST_ROOT 0x5f7fffffU /* whose square is finite */

/* A step is stored in 16 bits. They count sixteens up to the knee, which the usual span does not
 * pass, and 256s from there on, which reaches across all roots. */
#define O8_STEP_KNEE (51616U * 16)

O8_FN o8_u o8_unpack_step(o8_u in_low_half) {
    o8_u fine = o8_low_half_times(in_low_half, 16);
    o8_u coarse = 16 * fine - 15 * O8_STEP_KNEE;
    return o8_select_u(o8_less_i(fine, coarse), coarse, fine);
}

O8_FN o8_u o8_pack_step(o8_u step) { return o8_min_u(16 * step, step + 15 * O8_STEP_KNEE) / 256; }

/* The bits between a block's largest value and the smallest that deserves a code. Any value from
 * `significant` on does. */
O8_FN o8_u o8_range_span(o8_u absmax, o8_u least_key, float smallest, o8_f significant) {
    const o8_u usual = o8_splat_u(O8_RANGE_USUAL_SPAN);
    o8_u needed = absmax - o8_bits(significant);
    o8_u span = absmax - o8_max_u(least_key, o8_bits(o8_splat(smallest)));
    return o8_min_u(span, o8_select_u(o8_less_i(usual, needed), needed, usual));
}

O8_FN o8_scale o8_range_scale(o8_u absmax, o8_u span) {
    o8_scale scale = {absmax, (span / (254U * 256U) + 1) * 256U};
    return scale;
}

/* In a step. Whenever the grid moves against the values, all of them are rounded afresh, and an
 * average with a long memory gathers that noise. So the grid gets 3% of slack, follows the values
 * by whole codes, and is stretched only once the slack is gone or has doubled. */
O8_FN o8_scale o8_steady_range_scale(o8_scale old, o8_u absmax, o8_u span) {
    o8_u slack = 254 * old.step - span; /* wraps if the grid is too short */
    o8_f codes =
        o8_moderate_quotient(o8_to_float(absmax + slack / 2 - old.top), o8_to_float(old.step | 8));
    o8_u top = old.top + o8_truncate(codes) * old.step;
    o8_u most_slack = span / 16;
    o8_mask fits =
        o8_both(o8_both(o8_less_u(slack, most_slack + 1), o8_less_u(top - absmax, slack)),
                o8_less_u(top, o8_splat_u(O8_LARGEST_ROOT + 1)));
    o8_scale fresh = o8_range_scale(absmax, span + most_slack / 2);
    o8_scale scale = {o8_select_u(fits, top, fresh.top), o8_select_u(fits, old.step, fresh.step)};
    return scale;
}

/* Read as unsigned, zero's key is above all others, so it escapes both the search for the least
 * value and the rounding up to code 1. Read as signed, it is far below code 0. */
O8_FN o8_u o8_range_key(o8_f x) { return o8_bits(x) - 1U; }

/* What o8_range_encode() takes: the key, unless it is cheaper to take the key again there. */
O8_FN o8_u o8_range_number(o8_f x) { return o8_range_key(x) + O8_ADDS_WITHIN_MIN_MAX; }

/* It holds the keys of codes 1 and 128. The gain is a shade low, so that the two ends cannot round
 * out of the byte. */
O8_FN o8_encoder o8_range_encoder(o8_scale scale) {
    o8_f step = o8_to_float(o8_max_u(scale.step, o8_splat_u(1)));
    o8_encoder encoder = {o8_moderate_quotient(o8_splat(1 - 0x1p-22F), step),
                          scale.top - 254 * scale.step - 1, scale.top - 127 * scale.step - 1};
    return encoder;
}

O8_FN o8_u o8_range_encode(o8_u number, o8_encoder encoder, o8_u dither) {
    o8_u key = number - O8_ADDS_WITHIN_MIN_MAX;
    return o8_round_about_128(o8_to_float(o8_max_u(key, encoder.lowest) - encoder.middle),
                              encoder.gain, dither);
}

/* Its fields are integers. */
O8_FN o8_decoder o8_range_decoder(o8_scale scale) {
    o8_decoder decoder = {scale.step, o8_computed_once(scale.top - 255 * scale.step),
                          o8_splat_u(0)};
    return decoder;
}

O8_FN o8_f o8_range_decode(o8_u code, o8_decoder decoder) {
    return o8_from_bits(o8_zero_where_no_code(code, code * decoder.unit + decoder.offset));
}

#endif
