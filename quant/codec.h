/* One face for all codes. A block is encoded in three moves: note the extent of its numbers, choose
 * the scale, encode each number. */
#ifndef O8_QUANT_CODEC_H
#define O8_QUANT_CODEC_H

#include "quant/companded.h"
#include "quant/dynamic.h"
#include "quant/format.h"
#include "quant/linear.h"
#include "quant/range.h"

typedef struct o8_extent {
    o8_f absmax;
    o8_u least_key; /* for the range code */
} o8_extent;

O8_FN o8_extent o8_empty_extent(void) {
    o8_extent extent = {o8_splat(0), o8_splat_u(UINT32_MAX)};
    return extent;
}

/* Returns the number in the form that o8_encode() takes. */
O8_FN o8_u o8_extend(o8_extent *extent, o8_format format, o8_f x) {
    extent->absmax = format.is_signed ? o8_max_abs(extent->absmax, x) : o8_max(extent->absmax, x);
    if (format.code != O8_CODE_RANGE) return o8_bits(x);
    extent->least_key = o8_min_u(extent->least_key, o8_range_key(x));
    return o8_range_key(x);
}

/* An extent over all lanes, as floats' bits. */
typedef struct o8_bounds {
    uint32_t absmax, least_positive;
} o8_bounds;

/* The whole team calls this, and all get the result. */
O8_FN o8_bounds o8_bounds_of(o8_format format, o8_extent extent) {
    o8_bounds bounds = {o8_team_max(o8_max_lane(o8_bits(extent.absmax))), 0};
    if (format.code == O8_CODE_RANGE)
        bounds.least_positive = o8_team_min(o8_min_lane(extent.least_key)) + 1;
    return bounds;
}

O8_FN o8_scale o8_choose_range_scale(o8_format format, uint32_t absmax, uint32_t least_positive,
                                     const o8_scale *old) {
    /* A smaller root has a subnormal square, which is slow and would never decay to zero. */
    float smallest = format.form == O8_AS_ROOT ? 0x1p-63F : FLT_MIN;
    o8_scale zeros = {0, 0};
    if (o8_bits_float(absmax) < smallest) return zeros;
    uint32_t span = o8_range_span(absmax, least_positive, smallest);
    return old ? o8_steady_range_scale(*old, absmax, span) : o8_range_scale(absmax, span);
}

/* `old` is the block's scale before a step, and NULL outside one. */
O8_FN o8_scale o8_choose_scale(o8_format format, o8_bounds bounds, const o8_scale *old) {
    uint32_t absmax = bounds.absmax;
    switch (format.code) {
    case O8_CODE_RANGE: return o8_choose_range_scale(format, absmax, bounds.least_positive, old);
    case O8_CODE_DYNAMIC: return o8_dynamic_scale(absmax, format.is_signed, old != NULL);
    case O8_CODE_COMPANDED16: return o8_power_of_two_scale(absmax);
    default: return o8_short_scale(absmax);
    }
}

typedef struct o8_encoder {
    o8_scale scale;
    float gain;
} o8_encoder;

/* The one division that encoding a block takes. */
O8_FN float o8_encoding_gain(o8_format format, o8_scale scale) {
    switch (format.code) {
    case O8_CODE_RANGE: return o8_range_gain(scale);
    case O8_CODE_LINEAR: return o8_linear_gain(scale);
    case O8_CODE_DYNAMIC: return o8_gain_to(1, scale);
    default: return o8_gain_to(o8_curve_of(format.code).range, scale);
    }
}

/* Plain state is flushed, since x86 is slow on subnormals and they never decay. */
O8_FN o8_f o8_flush(o8_f x) {
    return o8_select(o8_less(o8_abs(x), o8_splat(FLT_MIN)), o8_splat(0), x);
}

/* Codes are as o8_store() takes them. `dither` has the high half O8_DITHER_PLUS_128. */
O8_FN o8_u o8_encode(o8_format format, o8_u number, o8_encoder encoder, bool in_step, o8_u dither) {
    float gain = encoder.gain;
    o8_f x = o8_from_bits(number);
    switch (format.code) {
    case O8_CODE_RANGE: return o8_range_encode(number, encoder.scale, gain, dither);
    case O8_CODE_LINEAR: return o8_linear_encode(x, gain, dither);
    case O8_CODE_DYNAMIC: return o8_dynamic_encode(x, gain, format.is_signed, in_step, dither);
    default:
        return o8_companded_encode(x, o8_curve_of(format.code), gain, format.is_signed, dither)
               << (format.code == O8_CODE_COMPANDED16 ? 16 : 0);
    }
}

O8_FN o8_f o8_decode(o8_format format, o8_u code, o8_scale scale) {
    switch (format.code) {
    case O8_CODE_FLOAT: return o8_from_bits(code);
    case O8_CODE_RANGE: return o8_range_decode(code, scale);
    case O8_CODE_LINEAR: return o8_linear_decode(code, scale);
    case O8_CODE_DYNAMIC: return o8_dynamic_decode(code, scale, format.is_signed);
    default:
        return o8_companded_decode(code >> (format.code == O8_CODE_COMPANDED16 ? 16 : 0),
                                   o8_curve_of(format.code), scale);
    }
}

O8_FN o8_f o8_number_of(o8_format format, o8_f value, o8_f first_number, o8_f eps) {
    if (format.form == O8_AS_ROOT) return o8_sqrt(value);
    return format.form == O8_AS_RATIO ? value / (first_number + eps) : value;
}

O8_FN o8_f o8_value_of(o8_format format, o8_f number, o8_f first_number, o8_f eps) {
    if (format.form == O8_AS_RATIO) return number * (first_number + eps);
    if (format.form == O8_AS_IS) return number;
    /* Only the 16-bit code rounds above the largest root, and so can square to infinity. */
    o8_f square = number * number;
    return format.code == O8_CODE_COMPANDED16 ? o8_min(square, o8_splat(FLT_MAX)) : square;
}

/* From the states' values to the numbers that are encoded. The root and the quotient are those that
 * the rule has just taken, and the compiler shares them. */
O8_FN void o8_to_numbers(const o8_formats *formats, const o8_f *value, o8_f eps, o8_f *number) {
    number[0] = value[0];
    O8_EACH_STATE(formats->count,
                  number[s] = o8_number_of(formats->state[s], value[s], number[0], eps));
}

#endif
