/* The range code, for values >= 0. A positive float's bits are a piecewise-linear logarithm, so
 * codes 1 to 255 are spaced evenly in bits, over the span of the block's positive values. Code 0 is
 * zero, and nothing else rounds to it. */
#ifndef O8_QUANT_RANGE_H
#define O8_QUANT_RANGE_H

#include "quant/dither.h"
#include "quant/scale.h"

#define O8_RANGE_WIDEST_SPAN (24U << 23) /* binades; smaller values round up */

#define O8_LARGEST_ROOT 0x5f7fffffU /* whose square is finite */

/* The bits between a block's largest value and the smallest that deserves a code. */
O8_FN uint32_t o8_range_span(uint32_t absmax, uint32_t least_positive, float smallest) {
    uint32_t floor = o8_float_bits(smallest);
    uint32_t span = absmax - (least_positive > floor ? least_positive : floor);
    return span < O8_RANGE_WIDEST_SPAN ? span : O8_RANGE_WIDEST_SPAN;
}

O8_FN o8_scale o8_range_scale(uint32_t absmax, uint32_t span) {
    o8_scale scale = {absmax, (span / (254U * 16U) + 1) * 16U};
    return scale;
}

/* In a step. Whenever the grid moves against the values, all of them are rounded afresh, and an
 * average with a long memory gathers that noise. So the grid gets 4% of slack, follows the values
 * by whole codes, and is stretched only once the slack is gone or has doubled. Which of the two
 * happens is unpredictable, hence no branches. */
O8_FN o8_scale o8_steady_range_scale(o8_scale old, uint32_t absmax, uint32_t span) {
    uint32_t slack = 254 * old.step - span; /* wraps if the grid is too short */
    float codes = (float)(int32_t)(absmax + slack / 2 - old.top) / (float)(int32_t)(old.step | 8);
    uint32_t top = old.top + (uint32_t)(int32_t)codes * old.step;
    bool fits = (slack <= span / 12) & (top - absmax < slack) & (top <= O8_LARGEST_ROOT);
    uint32_t keep = 0 - (uint32_t)fits;
    o8_scale fresh = o8_range_scale(absmax, span + span / 24);
    o8_scale scale = {(top & keep) | (fresh.top & ~keep), (old.step & keep) | (fresh.step & ~keep)};
    return scale;
}

/* A shade low, so that the two ends cannot round out of the byte. */
O8_FN float o8_range_gain(o8_scale scale) {
    return scale.step ? (1 - 0x1p-22F) / (float)scale.step : 0;
}

/* Read as unsigned, zero's key is above all others, so it escapes both the search for the least
 * value and the rounding up to code 1. Read as signed, it is far below code 0. */
O8_FN o8_u o8_range_key(o8_f x) { return o8_bits(x) - 1U; }

O8_FN o8_u o8_range_encode(o8_u key, o8_scale scale, float gain, o8_u dither) {
    key = o8_max_u(key, o8_splat_u(scale.top - 254 * scale.step - 1));
    return o8_round_about_128(o8_to_float(key - (scale.top - 127 * scale.step - 1)), gain, dither);
}

O8_FN o8_f o8_range_decode(o8_u code, o8_scale scale) {
    o8_u bits = code * scale.step + (scale.top - 255 * scale.step);
    return o8_from_bits(o8_zero_where_zero(code, bits));
}

#endif
