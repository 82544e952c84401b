/* The linear code, for signed values of like size: (code - 128) / 127 of the scale. */
#ifndef O8_QUANT_LINEAR_H
#define O8_QUANT_LINEAR_H

#include "quant/dither.h"
#include "quant/scale.h"

O8_FN o8_encoder o8_linear_encoder(o8_scale scale) { return o8_encoder_to(127, scale); }
O8_FN o8_decoder o8_linear_decoder(o8_scale scale) {
    return o8_affine_decoder(scale, o8_splat(1.0F / 127), 128);
}

O8_FN o8_u o8_linear_encode(o8_f x, o8_encoder encoder, o8_u dither) {
    return o8_round_about_128(x, encoder.gain, dither);
}

O8_FN o8_f o8_linear_decode(o8_u code, o8_decoder decoder) {
    return o8_affine_decode(o8_to_float(code), decoder);
}

#endif
