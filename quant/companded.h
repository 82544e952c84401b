/* The companded codes: a sign, then the leading bits of the float 1 + |x| * gain, counted from 1.
 * That curve is linear near zero and logarithmic above. It is straight between any two codes, so
 * dithered rounding has no bias. */
#ifndef O8_QUANT_COMPANDED_H
#define O8_QUANT_COMPANDED_H

#include "quant/dither.h"
#include "quant/format.h"
#include "quant/scale.h"

typedef struct o8_curve {
    int dropped_bits; /* of the float's mantissa */
    int sign_bit;     /* of the code; the bits below it are the magnitude */
    float range;      /* |x| * gain at the top of the scale */
} o8_curve;

O8_FN o8_curve o8_curve_of(o8_code code) {
    o8_curve four_binades = {18, 7, 14.75F};
    o8_curve sixteen_bits = {12, 15, 32768};
    return code == O8_CODE_COMPANDED16 ? sixteen_bits : four_binades;
}

/* For the 16-bit code. With a power of two, a value that has not changed keeps its code exactly. */
O8_FN o8_scale o8_power_of_two_scale(o8_u absmax) {
    return o8_scale_unless_tiny((absmax + 0x7fffffU) & O8_INFINITY_BITS, absmax,
                                O8_SMALLEST_ABSMAX);
}

/* A value that is only a few codes from zero mostly depends on how it was last rounded. The even
 * dither then rounds it down too soon, so there u also takes in `white`, which is new in each step.
 */
O8_FN o8_u o8_companded_encode(o8_f x, o8_curve curve, o8_f gain, bool is_signed, o8_u dither,
                               uint32_t white) {
    o8_u above_one = o8_bits(o8_fma(o8_abs(x), gain, o8_splat(1))) - O8_ONE_BITS;
    if (curve.sign_bit == 7)
        dither = o8_select_u(o8_less_i(above_one, o8_splat_u(32U << curve.dropped_bits)),
                             dither + white, dither);
    o8_u fraction = dither << 16 >> (32 - curve.dropped_bits);
    o8_u code = (above_one + fraction) >> curve.dropped_bits;
    if (is_signed) return code | o8_bits(x) >> 31 << curve.sign_bit;
    return o8_max_u(code, o8_min_u(o8_bits(x), o8_splat_u(1)));
}

O8_FN o8_decoder o8_companded_decoder(o8_curve curve, o8_scale scale) {
    return o8_affine_decoder(scale, o8_splat(1 / curve.range), 1);
}

O8_FN o8_f o8_companded_decode(o8_u code, o8_curve curve, o8_decoder decoder) {
    o8_u above_one = (code & ((1U << curve.sign_bit) - 1)) << curve.dropped_bits;
    return o8_with_sign(o8_affine_decode(o8_from_bits(above_one + O8_ONE_BITS), decoder),
                        code << (31 - curve.sign_bit));
}

#endif
