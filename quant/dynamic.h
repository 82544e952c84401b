/* The dynamic-exponent map of Dettmers et al. (2022), by arithmetic instead of by search.
 *
 * Decade i = 0..6 has n entries, 10^(i-6) * (0.1 + 0.9 * (k + 0.5) / n), where n is 2^i in the
 * signed map and twice that in the unsigned one. Zero and one complete it. An entry's rank counts
 * from zero's: the signed code is 127 plus or minus the rank, and the unsigned code is the rank. */
#ifndef O8_QUANT_DYNAMIC_H
#define O8_QUANT_DYNAMIC_H

#include "quant/dither.h"
#include "quant/scale.h"

/* The rank as a function of the magnitude, in eight segments: one from zero, and one from each
 * decade's first entry. Each is a line that bends at its last entry, towards the next segment. */
typedef struct o8_dynamic_segments {
    float start[8], slope[8], intercept[8], last_rank[8], bend[8];
} o8_dynamic_segments;

/* `extra` is 1 for the unsigned map, whose ranks start one lower than the count of entries. */
#define O8_START(decade, n, extra) (float)((decade) * (0.1 + 0.45 / (n)))
#define O8_SLOPE(decade, n, extra) (float)((n) / (0.9 * (decade)))
#define O8_INTERCEPT(decade, n, extra) (float)((n) - (extra) - (n) / 9.0 - 0.5)
#define O8_LAST_RANK(decade, n, extra) (float)(2 * (n)-1 - (extra))
#define O8_DECADES(entry, extra)                                                                   \
    entry(1e-6, 1 << (extra), extra), entry(1e-5, 2 << (extra), extra),                            \
        entry(1e-4, 4 << (extra), extra), entry(1e-3, 8 << (extra), extra),                        \
        entry(1e-2, 16 << (extra), extra), entry(1e-1, 32 << (extra), extra),                      \
        entry(1.0, 64 << (extra), extra)
/* The gap after a decade is three of its spacings wide; the gap before 1 is half of one. */
#define O8_SEGMENTS(extra)                                                                         \
    {                                                                                              \
        {0, O8_DECADES(O8_START, extra)},                                                          \
            {1 / O8_START(1e-6, 1 << (extra), extra), O8_DECADES(O8_SLOPE, extra)},                \
            {0, O8_DECADES(O8_INTERCEPT, extra)}, {1, O8_DECADES(O8_LAST_RANK, extra)}, {          \
            0, -2 / 3.0F, -2 / 3.0F, -2 / 3.0F, -2 / 3.0F, -2 / 3.0F, -2 / 3.0F, 1                 \
        }                                                                                          \
    }

O8_TABLE o8_dynamic_segments o8_signed_segments = O8_SEGMENTS(0);
O8_TABLE o8_dynamic_segments o8_unsigned_segments = O8_SEGMENTS(1);
O8_TABLE float o8_decade_tenths[8] = {1e-7F, 1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, 1};

/* The signed map has no -1. In a step that would shrink a block's most negative value again and
 * again, so there the scale leaves `headroom` for it. */
O8_FN o8_scale o8_dynamic_scale(uint32_t absmax, bool headroom) {
    float top = o8_bits_float(absmax);
    if (headroom) top *= (float)(1 / (1 - 0.45 / 64));
    o8_scale scale = {top < FLT_MIN ? 0 : o8_float_bits(top), 0};
    return scale;
}

O8_FN o8_f o8_dynamic_rank(o8_f magnitude, const o8_dynamic_segments *segments) {
    o8_u segment = o8_splat_u(0);
    O8_UNROLL
    for (uint32_t half = 4; half > 0; half /= 2) {
        o8_u later = segment + half;
        segment =
            o8_select_u(o8_less(magnitude, o8_lookup8(segments->start, later)), segment, later);
    }
    o8_f rank = o8_fma(magnitude, o8_lookup8(segments->slope, segment),
                       o8_lookup8(segments->intercept, segment));
    o8_f past_last = o8_max(rank - o8_lookup8(segments->last_rank, segment), o8_splat(0));
    return o8_fma(past_last, o8_lookup8(segments->bend, segment), rank);
}

O8_FN o8_u o8_dynamic_encode(o8_f x, float gain, bool is_signed, o8_u dither) {
    if (is_signed) {
        o8_f rank = o8_min(o8_dynamic_rank(o8_abs(x) * gain, &o8_signed_segments), o8_splat(128));
        return o8_round_about_128(o8_with_sign(rank, o8_bits(x)) - 1.0F, 1, dither);
    }
    o8_f rank = o8_min(o8_dynamic_rank(x * gain, &o8_unsigned_segments), o8_splat(255));
    rank = o8_from_bits(o8_zero_where_zero(o8_bits(x), o8_bits(o8_max(rank, o8_splat(1)))));
    return o8_round_about_128(rank - 128.0F, 1, dither);
}

/* The float n + k + 0.5 has the decade in its exponent and 1 + (k + 0.5) / n as its mantissa. */
O8_FN o8_f o8_dynamic_decode(o8_u code, o8_scale scale, bool is_signed) {
    o8_f signed_rank = is_signed ? o8_to_float(code) - 127.0F : o8_to_float(code);
    o8_f magnitude = is_signed ? o8_abs(signed_rank) : signed_rank;
    o8_u entry = o8_bits(magnitude + (is_signed ? 0.5F : 1.5F));
    o8_u decade = (entry >> 23) - (is_signed ? 127U : 128U);
    o8_f mantissa = o8_from_bits((entry & 0x7fffffU) | O8_ONE_BITS);
    o8_f value = o8_fma(mantissa, o8_splat(9), o8_splat(-8)) * o8_lookup8(o8_decade_tenths, decade);
    value =
        o8_from_bits(o8_zero_where_zero(o8_bits(magnitude), o8_bits(o8_min(value, o8_splat(1)))));
    value = value * o8_bits_float(scale.top);
    return is_signed ? o8_with_sign(value, o8_bits(signed_rank)) : value;
}

#endif
