/* What is built alike on every set of float lanes. */
#ifndef O8_SIMD_CHUNK_H
#define O8_SIMD_CHUNK_H

#include "simd/lanes.h"

#ifndef O8_ON_CUDA
O8_FN o8_u o8_computed_once(o8_u x) { return x; }
O8_FN o8_u o8_low_half_times(o8_u x, uint8_t factor) { return (x & 0xffffU) * factor; }
O8_FN o8_u o8_zero_where_no_code(o8_u code, o8_u bits) { return o8_zero_where_zero(code, bits); }

O8_FN uint32_t o8_lane(const o8_u *x, int lane) {
    uint32_t value;
    memcpy(&value, (const char *)x + sizeof value * (size_t)lane, sizeof value);
    return value;
}
#endif

O8_FN o8_mask o8_both(o8_mask a, o8_mask b) { return a & b; }

O8_FN o8_mask o8_is_finite(o8_f x) { return o8_less(o8_abs(x), o8_splat(INFINITY)); }

O8_FN o8_mask o8_is_nan(o8_f x) {
    return o8_less_i(o8_splat_u(O8_INFINITY_BITS), o8_bits(o8_abs(x)));
}

O8_FN uint32_t o8_sum_of_lanes(o8_u x) {
    uint32_t sum = 0;
    for (int lane = 0; lane < O8_WIDTH; lane++) sum += o8_lane(&x, lane);
    return sum;
}

/* Sets O8_WIDTH doubles. */
O8_FN void o8_add_widened(double *sums, o8_f a, o8_f b) {
    const o8_u first = o8_bits(a);
    const o8_u second = o8_bits(b);
    for (int lane = 0; lane < O8_WIDTH; lane++)
        sums[lane] =
            (double)o8_bits_float(o8_lane(&first, lane)) + o8_bits_float(o8_lane(&second, lane));
}

O8_FN void o8_unpack(o8_u *lanes, const void *bytes, int width) {
    if (width == 4)
        o8_unpack_u32(lanes, bytes);
    else if (width == 2)
        o8_unpack_high16(lanes, bytes);
    else
        o8_unpack_u8(lanes, bytes);
}

O8_FN void o8_store(void *array, int width, o8_position position, const o8_u *lanes) {
    o8_chunk_buffer buffer;
    void *bytes = o8_target(&buffer, array, width, position);
    if (width == 4)
        o8_pack_u32(bytes, lanes);
    else if (width == 2)
        o8_pack_high16(bytes, lanes);
    else
        o8_pack_u8(bytes, lanes);
    o8_commit(&buffer, array, width, position);
}

/* Zero in those lanes of the chunk's vector `i` that lie past the end of the block. */
O8_FN o8_f o8_clear_padding(o8_f x, o8_position position, int i) {
    if (o8_is_whole(position)) return x;
    o8_u left = o8_splat_u((uint32_t)(position.left - o8_offset_of_vector(position, i)));
    return o8_select(o8_less_i(o8_iota(), left), x, o8_splat(0));
}

#endif
