/* One float a lane: portable C, and CUDA. */
#ifndef O8_LANES_SCALAR_H
#define O8_LANES_SCALAR_H

enum { O8_WIDTH = 1, O8_PACK = 8 };
#define O8_REAL_MAX FLT_MAX

typedef float o8_f;
typedef uint32_t o8_u;
typedef bool o8_mask;

O8_FN o8_f o8_splat(float value) { return value; }
O8_FN o8_u o8_splat_u(uint32_t value) { return value; }
O8_FN o8_u o8_iota(void) { return 0; }
O8_FN o8_u o8_bits(o8_f x) { return o8_float_bits(x); }
O8_FN o8_f o8_from_bits(o8_u x) { return o8_bits_float(x); }
O8_FN o8_f o8_to_float(o8_u x) { return (float)(int32_t)x; }
O8_FN o8_u o8_truncate(o8_f x) { return (uint32_t)(int32_t)x; }
O8_FN o8_f o8_fma(o8_f a, o8_f b, o8_f c) { return fmaf(a, b, c); }
O8_FN o8_f o8_sqrt(o8_f x) { return sqrtf(x); }
O8_FN o8_u o8_min_u(o8_u a, o8_u b) { return a < b ? a : b; }
O8_FN o8_u o8_max_u(o8_u a, o8_u b) { return a > b ? a : b; }
O8_FN o8_mask o8_less(o8_f a, o8_f b) { return a < b; }
O8_FN o8_mask o8_less_i(o8_u a, o8_u b) { return (int32_t)a < (int32_t)b; }
O8_FN o8_mask o8_is_zero(o8_u x) { return x == 0; }
O8_FN o8_f o8_select(o8_mask mask, o8_f yes, o8_f no) { return mask ? yes : no; }
O8_FN o8_u o8_select_u(o8_mask mask, o8_u yes, o8_u no) { return mask ? yes : no; }
O8_FN int o8_count(o8_mask mask) { return mask; }
O8_FN o8_u o8_add_low16(o8_u a, o8_u b) { return (a & 0xffff0000U) | ((a + b) & 0xffffU); }
O8_FN o8_f o8_lookup8(const float *table, o8_u index) { return table[index & 7]; }
O8_FN uint32_t o8_max_lane(o8_u x) { return x; }
O8_FN uint32_t o8_min_lane(o8_u x) { return x; }
O8_FN void o8_add_squares(double *sums, o8_f x) { *sums += (double)x * (double)x; }

#ifdef __CUDACC__
typedef uint32_t o8_word;
O8_FN o8_f o8_min(o8_f a, o8_f b) { return fminf(a, b); }
O8_FN o8_f o8_max(o8_f a, o8_f b) { return fmaxf(a, b); }
O8_FN uint32_t o8_join_high16(o8_u low, o8_u high) { return __byte_perm(low, high, 0x7632); }
#else
typedef uint32_t o8_word __attribute__((may_alias, aligned(1)));
O8_FN o8_f o8_min(o8_f a, o8_f b) { return a < b ? a : b; }
O8_FN o8_f o8_max(o8_f a, o8_f b) { return a > b ? a : b; }
O8_FN uint32_t o8_join_high16(o8_u low, o8_u high) { return low >> 16 | (high & 0xffff0000U); }
#endif

O8_FN o8_f o8_max_abs(o8_f a, o8_f x) { return o8_max(a, fabsf(x)); }

O8_FN void o8_unpack_u8(o8_u *lanes, const void *bytes) {
    O8_EACH_VECTOR (i) lanes[i] = ((const o8_word *)bytes)[i / 4] >> (i % 4 * 8) & 0xffU;
}

O8_FN void o8_unpack_high16(o8_u *lanes, const void *bytes) {
    O8_EACH_VECTOR (i) {
        uint32_t pair = ((const o8_word *)bytes)[i / 2];
        lanes[i] = i % 2 ? pair & 0xffff0000U : pair << 16;
    }
}

O8_FN void o8_unpack_u32(o8_u *lanes, const void *bytes) {
    O8_EACH_VECTOR (i) lanes[i] = ((const o8_word *)bytes)[i];
}

O8_FN void o8_pack_u8(void *bytes, const o8_u *lanes) {
    O8_UNROLL
    for (int i = 0; i < O8_PACK; i += 4)
        ((o8_word *)bytes)[i / 4] =
            lanes[i] + (lanes[i + 1] << 8) + (lanes[i + 2] << 16) + (lanes[i + 3] << 24);
}

O8_FN void o8_pack_high16(void *bytes, const o8_u *lanes) {
    O8_UNROLL
    for (int i = 0; i < O8_PACK; i += 2)
        ((o8_word *)bytes)[i / 2] = o8_join_high16(lanes[i], lanes[i + 1]);
}

O8_FN void o8_pack_u32(void *bytes, const o8_u *lanes) {
    O8_EACH_VECTOR (i) ((o8_word *)bytes)[i] = lanes[i];
}

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define O8_NATIVE_F16
O8_FN void o8_unpack_f16(o8_f *lanes, const void *bytes) {
    O8_EACH_VECTOR (i) {
        uint32_t pair = ((const o8_word *)bytes)[i / 2];
        lanes[i] = __half2float(__ushort_as_half((unsigned short)(pair >> (i % 2 * 16))));
    }
}
#endif

#endif
