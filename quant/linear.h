/* The linear code, for signed values of like size: (code - 128) / 127 of the scale. */
#ifndef O8_QUANT_LINEAR_H
#define O8_QUANT_LINEAR_H

#include "quant/dither.h"
#include "quant/scale.h"

O8_FN float o8_linear_gain(o8_scale scale) { return o8_gain_to(127, scale); }

O8_FN o8_u o8_linear_encode(o8_f x, float gain, o8_u dither) {
    return o8_round_about_128(x, gain, dither);
}

O8_FN o8_f o8_linear_decode(o8_u code, o8_scale scale) {
    float unit = o8_bits_float(scale.top) * (1.0F / 127);
    return o8_fma(o8_to_float(code), o8_splat(unit), o8_splat(-128 * unit));
}

#endif
