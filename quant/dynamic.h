/* The dynamic-exponent map of Dettmers et al. (2022), by arithmetic instead of by search.
 *
 * Decade i = 0..6 has n entries, 10^(i-6) * (0.1 + 0.9 * (k + 0.5) / n), where n is 2^i in the
 * signed map and twice that in the unsigned one. Zero and one complete it. An entry's rank counts
 * from zero's: the signed code is 127 plus or minus the rank, and the unsigned code is the rank. */
#ifndef O8_QUANT_DYNAMIC_H
#define O8_QUANT_DYNAMIC_H

#include "quant/dither.h"
#include "quant/scale.h"

/* The entries in decade 0. */
O8_FN float o8_dynamic_fewest(bool is_signed) { return is_signed ? 1 : 2; }

/* The least and the largest entry between zero and one. */
O8_FN float o8_dynamic_first(bool is_signed) { return is_signed ? 5.5e-7F : 3.25e-7F; }
O8_FN float o8_dynamic_last(bool is_signed) {
    return 1 - 0.45F / 64 / o8_dynamic_fewest(is_signed);
}

/* With `headroom` the absmax falls on the last entry before one. Steps need that: the signed map
 * has no -1, which would shrink a block's most negative value again and again. It also spares
 * both maps' steps the short interval below one. */
O8_FN o8_scale o8_dynamic_scale(o8_u absmax, bool is_signed, bool headroom) {
    o8_f top = o8_from_bits(absmax);
    if (headroom) top *= 1 / o8_dynamic_last(is_signed);
    return o8_scale_unless_tiny(o8_bits(o8_min(top, o8_splat(FLT_MAX))), o8_bits(top), FLT_MIN);
}

/* Its top can be any normal float, so the quotient is not a moderate one. */
O8_FN o8_encoder o8_dynamic_encoder(o8_scale scale) {
    o8_f gain = 1 / o8_max(o8_from_bits(scale.top), o8_splat(FLT_MIN));
    return o8_encoder_with(o8_from_bits(o8_zero_where_zero(scale.top, o8_bits(gain))));
}

/* The six gaps between decades, each told by the decade below it. */
typedef struct o8_dynamic_gaps {
    float slope[8], intercept[8]; /* from a magnitude to its spacings past the last entry */
    float last_rank[8];
} o8_dynamic_gaps;

#define O8_SLOPE(decade, n, fewest) (float)((n) / (0.9 * (decade)))
#define O8_INTERCEPT(decade, n, fewest) (float)(0.5 - (n) / 0.9)
#define O8_LAST_RANK(decade, n, fewest) (2 * (n) - (fewest))
/* Entries 6 and 7 serve the magnitudes far above the last gap and below the first. */
#define O8_EACH_GAP(entry, n)                                                                      \
    {                                                                                              \
        entry(1e-6, n, n), entry(1e-5, 2 * (n), n), entry(1e-4, 4 * (n), n),                       \
            entry(1e-3, 8 * (n), n), entry(1e-2, 16 * (n), n), entry(1e-1, 32 * (n), n),           \
            entry(1e-1, 32 * (n), n), entry(1e-6, n, n)                                            \
    }
#define O8_GAPS(n)                                                                                 \
    { O8_EACH_GAP(O8_SLOPE, n), O8_EACH_GAP(O8_INTERCEPT, n), O8_EACH_GAP(O8_LAST_RANK, n) }

O8_TABLE o8_dynamic_gaps o8_signed_gaps = O8_GAPS(1);
O8_TABLE o8_dynamic_gaps o8_unsigned_gaps = O8_GAPS(2);

/* The rank is concave in the magnitude, so near a gap it is the least of three lines: the decade
 * below, the gap, which is three of its spacings wide, and the decade above, with five. Any gap's
 * lines give at least the rank. */
O8_FN o8_f o8_dynamic_rank(o8_f magnitude, bool is_signed, bool headroom) {
    const o8_dynamic_gaps *gaps = is_signed ? &o8_signed_gaps : &o8_unsigned_gaps;
    /* The float's bits serve as a logarithm. The factor is log10(2), less as much as makes the
     * rounded product 32 at the first gap, and has it count up in the middle of each decade. */
    o8_u gap = o8_bits(
        o8_fma(o8_to_float(o8_bits(magnitude)), o8_splat(0.29744F * 0x1p-23F), o8_splat(0x1p23F)));
    o8_f past = o8_fma(magnitude, o8_lookup8(gaps->slope, gap), o8_lookup8(gaps->intercept, gap));
    o8_f above = o8_fma(past, o8_splat(0.2F), o8_splat(0.4F));
    o8_f rank = o8_min(o8_min(past, past * (1.0F / 3)), above) + o8_lookup8(gaps->last_rank, gap);
    if (headroom) return rank;
    /* One is only half a spacing past the last entry. */
    float last_rank = 128 * o8_dynamic_fewest(is_signed) - o8_dynamic_fewest(is_signed);
    return rank + o8_max(rank - last_rank, o8_splat(0));
}

O8_FN o8_u o8_dynamic_encode(o8_f x, o8_f gain, bool is_signed, bool headroom, o8_u dither) {
    if (is_signed) {
        o8_f magnitude = o8_abs(x) * gain;
        o8_f rank = o8_min(o8_dynamic_rank(magnitude, true, headroom),
                           magnitude * (1 / o8_dynamic_first(true)));
        return o8_round_about_128(o8_with_sign(rank, o8_bits(x)) - 1.0F, o8_splat(1), dither);
    }
    /* A shade above the first entry, so that nothing positive rounds to zero. */
    o8_f magnitude = o8_max(x * gain, o8_splat(o8_dynamic_first(false) * 1.0001F));
    o8_f rank = o8_dynamic_rank(magnitude, false, headroom);
    return o8_zero_where_zero(o8_bits(x), o8_round_about_128(rank - 128.0F, o8_splat(1), dither));
}

/* An entry is (9 * level + offset) * unit, where level = m * (1 + (k + 0.5) / n) for m = 2^(i + 1).
 * Its exponent thus names the decade. Zero and one are eight binades apart, and share a line. */
typedef struct o8_dynamic_decades {
    float offset[8], unit[8];
} o8_dynamic_decades;

#define O8_DECADES(zero, one)                                                                      \
    {                                                                                              \
        {-16, -32, -64, -128, -256, -512, -1024, -9 * (zero)}, {                                   \
            1e-7F / 2, 1e-6F / 4, 1e-5F / 8, 1e-4F / 16, 1e-3F / 32, 1e-2F / 64, 1e-1F / 128,      \
                1 / (9 * ((one) - (zero)))                                                         \
        }                                                                                          \
    }

O8_TABLE o8_dynamic_decades o8_signed_decades = O8_DECADES(1.0F, 257.0F);
O8_TABLE o8_dynamic_decades o8_unsigned_decades = O8_DECADES(1.5F, 256.5F);

O8_FN o8_decoder o8_dynamic_decoder(o8_scale scale) {
    o8_decoder decoder = {scale.top, o8_splat_u(0), o8_splat_u(0)};
    return decoder;
}

O8_FN o8_f o8_dynamic_decode(o8_u code, o8_decoder decoder, bool is_signed) {
    const o8_dynamic_decades *decades = is_signed ? &o8_signed_decades : &o8_unsigned_decades;
    o8_f rank = is_signed ? o8_to_float(code) - 127.0F : o8_to_float(code);
    o8_f level = is_signed ? o8_fma(o8_abs(rank), o8_splat(2), o8_splat(1)) : rank + 1.5F;
    o8_u decade = o8_bits(level) >> 23;
    o8_f value = o8_fma(level, o8_splat(9), o8_lookup8(decades->offset, decade)) *
                 o8_lookup8(decades->unit, decade) * o8_from_bits(decoder.unit);
    return is_signed ? o8_with_sign(value, o8_bits(rank)) : value;
}

#endif
