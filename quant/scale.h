/* What the codes know of a block. */
#ifndef O8_QUANT_SCALE_H
#define O8_QUANT_SCALE_H

#include "kernels/lanes/inline.h"

/* Stored with the block. All zero makes every code decode to zero. */
typedef struct o8_scale {
    uint32_t top;  /* a float's bits: the absmax, or a little more */
    uint32_t step; /* range code only: bits between two codes, a multiple of 16 below 2^20 */
} o8_scale;

/* Under this, reciprocals overflow, and the block is stored as zeros. */
#define O8_SMALLEST_ABSMAX 0x1p-110F

/* Strictly above the absmax, by more than any rounding error of the encoders, in 16 bits. */
O8_FN o8_scale o8_short_scale(uint32_t absmax) {
    o8_scale scale = {(absmax + 0x10080U) & 0xffff0000U, 0};
    if (o8_bits_float(absmax) < O8_SMALLEST_ABSMAX) scale.top = 0;
    return scale;
}

/* The factor that takes the scale's top to `range`. */
O8_FN float o8_gain_to(float range, o8_scale scale) {
    return scale.top ? range / o8_bits_float(scale.top) : 0;
}

#endif
