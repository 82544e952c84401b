/* The fraction u in floor(x + u). It runs through index * a + step * b + key for irrational a and
 * b, so that each element's roundings even out within a few steps, which white noise does not do.
 * The index is the element's in the whole tensor, whatever the thread or shard. */
#ifndef O8_QUANT_DITHER_H
#define O8_QUANT_DITHER_H

#include "quant/dither_keys.h"
#include "simd/chunk.h"

/* For one chunk. The low 16 bits of `first` are u in its first vector. The high half is constant,
 * and chosen by the user. */
typedef struct o8_dither {
    o8_u first;
    uint32_t a;
} o8_dither;

/* With this high half the value, read as a float, is 128 + u. */
#define O8_DITHER_PLUS_128 0x43000000U

/* Starts at the element whose index, times the quantity's a, is to be added to `phase`. */
O8_FN o8_dither o8_dither_from(int quantity, uint32_t phase, uint32_t index, uint32_t high_half) {
    uint32_t a = o8_dither_index_constant(quantity);
    o8_dither dither = {o8_splat_u(((index * a + phase) & 0xffffU) | high_half), a};
    if (O8_WIDTH > 1) dither.first = o8_add_low16(dither.first, o8_iota() * a & 0xffffU);
    return dither;
}

/* u = 1/2, which rounds to nearest. */
O8_FN o8_dither o8_no_dither(uint32_t high_half) {
    o8_dither dither = {o8_splat_u(0x8000U | high_half), 0};
    return dither;
}

O8_FN o8_dither o8_dither_after(o8_dither dither, int elements) {
    uint32_t stride = (uint32_t)elements * dither.a & 0xffffU;
    if (elements) dither.first = o8_add_low16(dither.first, o8_splat_u(stride));
    return dither;
}

/* Of the chunk's vector `i`. */
O8_FN o8_u o8_dither_at(o8_dither dither, o8_position position, int i) {
    return o8_dither_after(dither, o8_offset_of_vector(position, i)).first;
}

/* The same, with the high half of `noise` added to u. `high_half` is the dither's own. */
O8_FN o8_u o8_mixed_dither_at(o8_dither dither, uint32_t high_half, o8_position position, int i,
                              o8_u noise) {
    if (O8_WIDTH > 1) return o8_add_low16(o8_dither_at(dither, position, i), noise >> 16);
    /* In a word's high half a sum wraps by itself, and a GPU shifts it down for free. */
    noise += (dither.first << 16) + ((uint32_t)o8_offset_of_vector(position, i) * dither.a << 16);
    return high_half | noise >> 16;
}

/* floor(x * gain + 128 + u) as a byte, for x * gain <= 127. Exactly 128 for x = 0. */
O8_FN o8_u o8_round_about_128(o8_f x, o8_f gain, o8_u dither_plus_128) {
    return o8_to_byte(o8_fma(x, gain, o8_from_bits(dither_plus_128)));
}

#endif
