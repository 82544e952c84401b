/* The deep code, for values whose sign counts: a companded code that reaches as far down as its
 * block needs. It spans 8 binades with 16 codes each, and gains one more for every two at its low
 * end that make do with 8 codes each. The low bits of the scale's top count these extra binades. */
#ifndef O8_QUANT_DEEP_H
#define O8_QUANT_DEEP_H

#include "quant/dither.h"
#include "quant/scale.h"

enum { O8_MOST_EXTRA_BINADES = 8 };

#define O8_DEEP_RANGE 247.0F /* |x| * gain at the top of the scale, without extra binades */

/* The least magnitude gets about four codes above zero, or more. */
O8_FN o8_scale o8_deep_scale(o8_u absmax, o8_u least_key) {
    o8_u binades = (absmax - least_key) >> 23;
    o8_u extra = o8_min_u(o8_max_u(binades, o8_splat_u(9)) - 9, o8_splat_u(O8_MOST_EXTRA_BINADES));
    /* Once all binades have 8 codes, the last code lies 3% under the top. */
    o8_u headroom = (extra & O8_MOST_EXTRA_BINADES) << 16;
    return o8_scale_unless_tiny(o8_short_scale(absmax + headroom).top | extra, absmax,
                                O8_SMALLEST_ABSMAX);
}

/* The extra binades, as a difference of two floats' bits. */
O8_FN o8_u o8_extra_bits(o8_scale scale) { return scale.top << 23; }

/* Above the float whose bits are in `lowest`, a binade has 16 codes. `middle` is all that
 * o8_deep_encode() has to subtract. */
O8_FN o8_encoder o8_deep_encoder(o8_scale scale) {
    o8_encoder encoder = o8_encoder_to(O8_DEEP_RANGE, scale);
    encoder.gain = o8_from_bits(o8_bits(encoder.gain) + o8_extra_bits(scale));
    encoder.lowest = o8_computed_once(O8_ONE_BITS + 2 * o8_extra_bits(scale));
    encoder.middle = o8_computed_once(encoder.lowest + O8_ONE_BITS + (O8_DITHER_PLUS_128 << 4));
    return encoder;
}

O8_FN o8_u o8_deep_encode(o8_f x, o8_encoder encoder, o8_u dither) {
    o8_u bits = o8_bits(o8_fma(o8_abs(x), encoder.gain, o8_splat(1)));
    o8_u dithered = bits + o8_max_u(bits, encoder.lowest) + (dither << 4) - encoder.middle;
    return dithered >> 20 | o8_bits(x) >> 31 << 7;
}

O8_FN o8_decoder o8_deep_decoder(o8_scale scale) {
    o8_u inverse_range = o8_bits(o8_splat(1 / O8_DEEP_RANGE)) - o8_extra_bits(scale);
    o8_decoder decoder = o8_affine_decoder(scale, o8_from_bits(inverse_range), 1);
    decoder.extra = o8_computed_once(o8_extra_bits(scale));
    return decoder;
}

O8_FN o8_f o8_deep_decode(o8_u code, o8_decoder decoder) {
    o8_u fine = (code & 127) << 19;
    o8_u bits = fine + o8_min_u(fine, decoder.extra) + O8_ONE_BITS;
    return o8_with_sign(o8_affine_decode(o8_from_bits(bits), decoder), code << 24);
}

#endif
