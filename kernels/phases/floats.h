/* Loads and stores a chunk of weights or gradients. Fetching and reading are apart so that a GPU
 * has all loads under way before it waits for one. */
#ifndef O8_PHASES_FLOATS_H
#define O8_PHASES_FLOATS_H

#include "kernels/plan.h"
#include "quant/dither.h"
#include "quant/half.h"

typedef struct o8_fetched_floats {
    o8_chunk_buffer main, residual;
} o8_fetched_floats;

/* The array that holds the leading bits. */
O8_FN o8_floats o8_leading_floats(const o8_floats *floats) {
    return floats->rounding == O8_ROUND_MASTER ? o8_plain_floats(floats->extra, O8_F32) : *floats;
}

O8_FN int o8_float_width(const o8_floats *floats) { return floats->dtype == O8_F32 ? 4 : 2; }

O8_FN void o8_fetch_floats(o8_fetched_floats *fetched, const o8_floats *floats,
                           o8_position position) {
    o8_floats leading = o8_leading_floats(floats);
    int residual_width = o8_residual_width(floats->rounding);
    o8_fetch(&fetched->main, leading.data, o8_float_width(&leading), position);
    if (residual_width) o8_fetch(&fetched->residual, floats->extra, residual_width, position);
}

O8_FN void o8_apply_residual(o8_u *half, const void *bytes, int width) {
    o8_u residual[O8_PACK];
    o8_unpack(residual, bytes, width);
    O8_EACH_VECTOR (i)
        half[i] = o8_add_residual(half[i], width == 1 ? residual[i] << 8 : residual[i] >> 16);
}

O8_FN void o8_read_floats(o8_f *x, const o8_fetched_floats *fetched, const o8_floats *floats,
                          o8_position position) {
    o8_floats leading = o8_leading_floats(floats);
    const void *bytes =
        o8_fetched_bytes(&fetched->main, leading.data, o8_float_width(&leading), position);
    int residual_width = o8_residual_width(floats->rounding);
    o8_u bits[O8_PACK];
    if (leading.dtype == O8_F32) {
        o8_unpack_u32(bits, bytes);
        O8_EACH_VECTOR (i) x[i] = o8_from_bits(bits[i]);
        return;
    }
#ifdef O8_NATIVE_F16
    if (floats->dtype == O8_F16 && !residual_width) {
        o8_unpack_f16(x, bytes);
        return;
    }
#endif
    o8_unpack_high16(bits, bytes);
    if (residual_width)
        o8_apply_residual(
            bits, o8_fetched_bytes(&fetched->residual, floats->extra, residual_width, position),
            residual_width);
    O8_EACH_VECTOR (i) x[i] = o8_from_long_half(bits[i], floats->dtype);
}

O8_FN void o8_load_floats(o8_f *x, const o8_floats *floats, o8_position position) {
    o8_fetched_floats fetched;
    o8_fetch_floats(&fetched, floats, position);
    o8_read_floats(x, &fetched, floats, position);
}

O8_FN void o8_store_words(void *array, o8_position position, const o8_f *x) {
    o8_u bits[O8_PACK];
    O8_EACH_VECTOR (i) bits[i] = o8_bits(x[i]);
    o8_store(array, 4, position, bits);
}

/* Stores the residual, and leaves the rounded weights in `half`. */
O8_FN void o8_split_off_residual(o8_u *half, const o8_floats *floats, o8_position position,
                                 const o8_u *dither) {
    o8_u residual[O8_PACK];
    if (floats->rounding == O8_ROUND_RESIDUAL8) {
        O8_EACH_VECTOR (i) half[i] += dither[i] >> 8;
        O8_EACH_VECTOR (i) residual[i] = half[i] >> 8 & 0xffU;
        o8_store(floats->extra, 1, position, residual);
    } else {
        O8_EACH_VECTOR (i) residual[i] = half[i] << 16;
        o8_store(floats->extra, 2, position, residual);
    }
    O8_EACH_VECTOR (i) half[i] = o8_round_half_for_residual(half[i]);
}

/* A NaN must be O8_GPU_NAN_BITS: a GPU makes that of any, and x86 keeps what it is given. */
O8_FN void o8_store_dithered_f16(void *array, o8_position position, const o8_f *x,
                                 const o8_u *dither) {
    o8_f moved[O8_PACK];
    O8_EACH_VECTOR (i) moved[i] = o8_dither_for_f16(x[i], dither[i]);
#ifdef O8_NATIVE_F16_TRUNCATION
    o8_chunk_buffer buffer;
    o8_pack_truncated_f16(o8_target(&buffer, array, 2, position), moved);
    o8_commit(&buffer, array, 2, position);
#else
    o8_u half[O8_PACK];
    O8_EACH_VECTOR (i)
        half[i] = o8_select_u(o8_is_nan(x[i]), o8_splat_u(O8_GPU_NAN_BITS),
                              o8_to_long_f16(moved[i], false));
    o8_store(array, 2, position, half);
#endif
}

O8_FN void o8_store_nearest(const o8_floats *floats, o8_position position, const o8_f *x) {
#ifdef O8_NATIVE_BF16_ROUNDING
    if (floats->dtype == O8_BF16) {
        o8_chunk_buffer buffer;
        o8_pack_nearest_bf16(o8_target(&buffer, floats->data, 2, position), x);
        o8_commit(&buffer, floats->data, 2, position);
        return;
    }
#endif
    o8_u half[O8_PACK];
    O8_EACH_VECTOR (i) half[i] = o8_round_half_to_even(o8_to_long_half(x[i], floats->dtype, true));
    o8_store(floats->data, 2, position, half);
}

O8_FN bool o8_is_dithered_f16(const o8_floats *floats) {
    return floats->dtype == O8_F16 && floats->rounding == O8_ROUND_STOCHASTIC;
}

/* The high half that o8_store_floats() wants of its dither. */
O8_FN uint32_t o8_dither_base(const o8_floats *floats) {
    return o8_is_dithered_f16(floats) ? O8_DITHER_PLUS_128 : 0;
}

O8_FN bool o8_is_dithered(const o8_floats *floats) {
    return floats->rounding == O8_ROUND_STOCHASTIC || floats->rounding == O8_ROUND_RESIDUAL8;
}

/* `dither` has a value for each vector, where o8_is_dithered(). */
O8_FN void o8_store_floats(const o8_floats *floats, o8_position position, const o8_f *x,
                           const o8_u *dither) {
    o8_u half[O8_PACK];
    if (floats->dtype == O8_F32) {
        o8_store_words(floats->data, position, x);
        return;
    }
    if (o8_is_dithered_f16(floats)) {
        o8_store_dithered_f16(floats->data, position, x, dither);
        return;
    }
    if (floats->rounding == O8_ROUND_STOCHASTIC) {
        /* A NaN here was read as bf16 and left alone, so the sum cannot carry out of it. */
        O8_EACH_VECTOR (i) half[i] = o8_bits(x[i]) + dither[i];
    } else if (o8_residual_width(floats->rounding)) {
        O8_EACH_VECTOR (i) half[i] = o8_to_long_half(x[i], floats->dtype, false);
        o8_split_off_residual(half, floats, position, dither);
    } else {
        if (floats->rounding == O8_ROUND_MASTER) o8_store_words(floats->extra, position, x);
        o8_store_nearest(floats, position, x);
        return;
    }
    o8_store(floats->data, 2, position, half);
}

#endif
