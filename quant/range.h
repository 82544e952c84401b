/* The range code, for values >= 0. A positive float's bits are a piecewise-linear logarithm, so
 * codes 1 to 255 are spaced evenly in bits, from the block's smallest positive value to its
 * largest. Code 0 is zero, and nothing else rounds to it. */
#ifndef O8_QUANT_RANGE_H
#define O8_QUANT_RANGE_H

#include "quant/dither.h"
#include "quant/scale.h"

#define O8_RANGE_WIDEST_SPAN (24U << 23) /* binades; smaller values round up */

/* A block whose `top` is under `smallest` becomes zeros. The top stays exact: rounded, it would
 * shift the whole grid from step to step. */
O8_FN o8_scale o8_range_scale(uint32_t top, uint32_t least_positive, float smallest) {
    o8_scale scale = {0, 0};
    if (o8_bits_float(top) < smallest) return scale;
    uint32_t floor = o8_float_bits(smallest);
    uint32_t span = top - (least_positive > floor ? least_positive : floor);
    if (span > O8_RANGE_WIDEST_SPAN) span = O8_RANGE_WIDEST_SPAN;
    scale.top = top;
    scale.step = (span / (254U * 16U) + 1) * 16U;
    return scale;
}

/* A shade low, so that the two ends cannot round out of the byte. */
O8_FN float o8_range_gain(o8_scale scale) {
    return scale.step ? (1 - 0x1p-22F) / (float)scale.step : 0;
}

O8_FN o8_u o8_range_encode(o8_f x, o8_scale scale, float gain, o8_u dither) {
    o8_u bits = o8_max_u(o8_bits(x), o8_splat_u(scale.top - 254 * scale.step));
    o8_f from_middle = o8_to_float(bits - (scale.top - 127 * scale.step));
    o8_u code = o8_round_about_128(from_middle, gain, dither);
    return o8_select_u(o8_is_zero(o8_bits(x)), o8_splat_u(0), code);
}

O8_FN o8_f o8_range_decode(o8_u code, o8_scale scale) {
    o8_u bits = code * scale.step + (scale.top - 255 * scale.step);
    return o8_from_bits(o8_select_u(o8_is_zero(code), o8_splat_u(0), bits));
}

#endif
