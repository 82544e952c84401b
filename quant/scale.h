/* What the codes know of a block. Each lane has a block's scale: a CPU chooses those of several
 * blocks at once, and then spreads one over all lanes to code its elements. */
#ifndef O8_QUANT_SCALE_H
#define O8_QUANT_SCALE_H

#include "simd/chunk.h"
#include "simd/roots.h"

/* Stored with the block. All zero makes every code decode to zero. */
typedef struct o8_scale {
    o8_u top;  /* a float's bits: the absmax, or a little more */
    o8_u step; /* range code only: bits between two codes, as o8_pack_step() can store */
} o8_scale;

/* What follows from a scale, once for each block. Each code says what the fields hold. */
typedef struct o8_decoder {
    o8_u unit, offset, extra;
} o8_decoder;

typedef struct o8_encoder {
    o8_f gain;
    o8_u lowest, middle;
} o8_encoder;

/* Under this, reciprocals overflow, and the block is stored as zeros. */
#define O8_SMALLEST_ABSMAX 0x1p-110F

O8_FN o8_scale o8_scale_unless_tiny(o8_u top, o8_u absmax, float smallest) {
    o8_u zero = o8_splat_u(0);
    o8_scale scale = {o8_select_u(o8_less(o8_from_bits(absmax), o8_splat(smallest)), zero, top),
                      zero};
    return scale;
}

/* Strictly above the absmax, by more than any rounding error of the encoders, in 16 bits. */
O8_FN o8_scale o8_short_scale(o8_u absmax) {
    return o8_scale_unless_tiny((absmax + 0x10080U) & 0xffff0000U, absmax, O8_SMALLEST_ABSMAX);
}

O8_FN o8_encoder o8_encoder_with(o8_f gain) {
    o8_encoder encoder = {gain, o8_splat_u(0), o8_splat_u(0)};
    return encoder;
}

/* Takes the scale's top to `range`, which is from 4 to 2^15. Any top above O8_SMALLEST_ABSMAX
 * leaves room to quarter both, and then the largest has a normal reciprocal too. */
O8_FN o8_encoder o8_encoder_to(float range, o8_scale scale) {
    o8_mask has_gain = o8_less_u(scale.top - 1, o8_splat_u(O8_INFINITY_BITS - 1));
    o8_f gain = o8_moderate_quotient(o8_splat(range / 4), o8_from_bits(scale.top) * 0.25F);
    return o8_encoder_with(o8_select(has_gain, gain, o8_splat(0)));
}

/* For the codes whose value is x * unit + offset, which is zero at `origin`. Both are floats. */
O8_FN o8_decoder o8_affine_decoder(o8_scale scale, o8_f inverse_range, float origin) {
    o8_f unit = o8_from_bits(scale.top) * inverse_range;
    o8_decoder decoder = {o8_bits(unit), o8_bits(unit * -origin), o8_splat_u(0)};
    return decoder;
}

O8_FN o8_f o8_affine_decode(o8_f x, o8_decoder decoder) {
    return o8_fma(x, o8_from_bits(decoder.unit), o8_from_bits(decoder.offset));
}

#endif
