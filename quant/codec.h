/* One face for all codes. A block is encoded in three moves: note the extent of its numbers, choose
 * the scale, encode each number. */
#ifndef O8_QUANT_CODEC_H
#define O8_QUANT_CODEC_H

#include "quant/companded.h"
#include "quant/deep.h"
#include "quant/dynamic.h"
#include "quant/format.h"
#include "quant/linear.h"
#include "quant/range.h"

/* In each lane, of the numbers that it has seen. */
typedef struct o8_extent {
    o8_u absmax;    /* a float's bits; of unsigned numbers, it keeps a NaN */
    o8_u least_key; /* for the codes that use it */
} o8_extent;

O8_FN o8_extent o8_empty_extent(void) {
    o8_extent extent = {o8_splat_u(0), o8_splat_u(UINT32_MAX)};
    return extent;
}

/* Plain state is flushed, since x86 is slow on subnormals and they never decay. */
O8_FN o8_f o8_flush(o8_f x) {
    return o8_select(o8_less(o8_abs(x), o8_splat(FLT_MIN)), o8_splat(0), x);
}

/* Returns the number in the form that o8_encode() takes. */
O8_FN o8_u o8_extend(o8_extent *extent, o8_format format, o8_f x) {
    extent->absmax = format.is_signed ? o8_bits(o8_max_abs(o8_from_bits(extent->absmax), x))
                                      : o8_max_u(extent->absmax, o8_bits(x));
    if (format.code == O8_CODE_FLOAT) return o8_bits(o8_flush(x));
    if (o8_traits[format.code].uses_least)
        extent->least_key =
            o8_min_u(extent->least_key, o8_range_key(format.is_signed ? o8_abs(x) : x));
    return format.code == O8_CODE_RANGE ? o8_range_number(x) : o8_bits(x);
}

O8_FN o8_scale o8_choose_range_scale(o8_format format, o8_extent extent, const o8_scale *old,
                                     o8_f eps) {
    /* A smaller root has a subnormal square, which is slow and would never decay to zero. */
    float smallest = format.form == O8_AS_ROOT ? 0x1p-63F : FLT_MIN;
    /* Far under eps, a root that is rounded up changes no update. */
    o8_f significant = format.form == O8_AS_ROOT ? eps * 0x1p-6F : o8_splat(INFINITY);
    o8_u span = o8_range_span(extent.absmax, extent.least_key, smallest, significant);
    o8_scale scale = old ? o8_steady_range_scale(*old, extent.absmax, span)
                         : o8_range_scale(extent.absmax, span);
    scale.top = o8_scale_unless_tiny(scale.top, extent.absmax, smallest).top;
    scale.step = o8_scale_unless_tiny(scale.step, extent.absmax, smallest).top;
    return scale;
}

/* From the extent of a whole block. `old` is its scale before a step, and NULL outside one. */
O8_FN o8_scale o8_choose_scale(o8_format format, o8_extent extent, const o8_scale *old, o8_f eps) {
    switch (format.code) {
    case O8_CODE_RANGE: return o8_choose_range_scale(format, extent, old, eps);
    case O8_CODE_DYNAMIC: return o8_dynamic_scale(extent.absmax, format.is_signed, old != NULL);
    case O8_CODE_COMPANDED16: return o8_power_of_two_scale(extent.absmax);
    case O8_CODE_DEEP: return o8_deep_scale(extent.absmax, extent.least_key);
    default: return o8_short_scale(extent.absmax);
    }
}

O8_FN o8_encoder o8_encoder_of(o8_format format, o8_scale scale) {
    switch (format.code) {
    case O8_CODE_RANGE: return o8_range_encoder(scale);
    case O8_CODE_LINEAR: return o8_linear_encoder(scale);
    case O8_CODE_DEEP: return o8_deep_encoder(scale);
    case O8_CODE_DYNAMIC: return o8_dynamic_encoder(scale);
    default: return o8_encoder_to(o8_curve_of(format.code).range, scale);
    }
}

/* 16-bit codes sit in the high halves of their lanes. */
O8_FN int o8_lane_shift(o8_code code) { return o8_code_width(code) == 2 ? 16 : 0; }

/* Codes are as o8_store() takes them. `dither` has the high half O8_DITHER_PLUS_128. */
O8_FN o8_u o8_encode(o8_format format, o8_u number, o8_encoder encoder, bool in_step, o8_u dither,
                     uint32_t white) {
    o8_f x = o8_from_bits(number);
    o8_f gain = encoder.gain;
    switch (format.code) {
    case O8_CODE_FLOAT: return number;
    case O8_CODE_RANGE: return o8_range_encode(number, encoder, dither);
    case O8_CODE_LINEAR: return o8_linear_encode(x, encoder, dither);
    case O8_CODE_DEEP: return o8_deep_encode(x, encoder, dither);
    case O8_CODE_DYNAMIC: return o8_dynamic_encode(x, gain, format.is_signed, in_step, dither);
    default:
        return o8_companded_encode(x, o8_curve_of(format.code), gain, format.is_signed, dither,
                                   white)
               << o8_lane_shift(format.code);
    }
}

O8_FN o8_decoder o8_decoder_of(o8_format format, o8_scale scale) {
    switch (format.code) {
    case O8_CODE_RANGE: return o8_range_decoder(scale);
    case O8_CODE_LINEAR: return o8_linear_decoder(scale);
    case O8_CODE_DEEP: return o8_deep_decoder(scale);
    case O8_CODE_DYNAMIC: return o8_dynamic_decoder(scale);
    default: return o8_companded_decoder(o8_curve_of(format.code), scale);
    }
}

O8_FN o8_f o8_decode(o8_format format, o8_u code, o8_decoder decoder) {
    switch (format.code) {
    case O8_CODE_FLOAT: return o8_from_bits(code);
    case O8_CODE_RANGE: return o8_range_decode(code, decoder);
    case O8_CODE_LINEAR: return o8_linear_decode(code, decoder);
    case O8_CODE_DEEP: return o8_deep_decode(code, decoder);
    case O8_CODE_DYNAMIC: return o8_dynamic_decode(code, decoder, format.is_signed);
    default:
        return o8_companded_decode(code >> o8_lane_shift(format.code), o8_curve_of(format.code),
                                   decoder);
    }
}

O8_FN o8_f o8_number_of(o8_format format, o8_f value, o8_f first_number, o8_f eps,
                        o8_watch *watch) {
    if (format.form == O8_AS_ROOT) return o8_root(watch, value);
    return format.form == O8_AS_RATIO ? o8_quotient(watch, value, first_number, eps) : value;
}

O8_FN o8_f o8_value_of(o8_format format, o8_f number, o8_f first_number, o8_f eps) {
    if (format.form == O8_AS_RATIO) return number * (first_number + eps);
    if (format.form == O8_AS_IS) return number;
    /* Only the 16-bit code rounds above the largest root, and so can square to infinity. */
    o8_f square = number * number;
    return format.code == O8_CODE_COMPANDED16 ? o8_min(square, o8_splat(FLT_MAX)) : square;
}

/* From the states' values to the numbers that are encoded. The first root and the quotient are
 * those that the rule has just taken: the compiler shares them, and the watch has seen them. */
O8_FN void o8_to_numbers(const o8_formats *formats, const o8_f *value, o8_f eps, o8_watch *watch,
                         o8_f *number) {
    const o8_format *format = formats->state;
    o8_watch again = o8_new_watch();
    o8_watch *repeat = watch ? &again : NULL;
    number[0] = value[0];
    O8_EACH_STATE(formats->count,
                  number[s] = o8_number_of(format[s], value[s], number[0], eps,
                                           s > 0 && format[s].form == O8_AS_ROOT ? watch : repeat));
}

#endif
