/* Arithmetic on one float a lane, which portable C and CUDA share. */
#ifndef O8_SIMD_SCALAR_H
#define O8_SIMD_SCALAR_H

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
O8_FN o8_f o8_sqrt(o8_f x) { return sqrtf(x); }
O8_FN o8_u o8_min_u(o8_u a, o8_u b) { return a < b ? a : b; }
O8_FN o8_u o8_max_u(o8_u a, o8_u b) { return a > b ? a : b; }
O8_FN o8_mask o8_less(o8_f a, o8_f b) { return a < b; }
O8_FN o8_mask o8_less_i(o8_u a, o8_u b) { return (int32_t)a < (int32_t)b; }
O8_FN o8_mask o8_less_u(o8_u a, o8_u b) { return a < b; }
O8_FN o8_u o8_zero_where_zero(o8_u test, o8_u x) { return test ? x : 0; }
O8_FN o8_f o8_select(o8_mask mask, o8_f yes, o8_f no) { return mask ? yes : no; }
O8_FN o8_u o8_select_u(o8_mask mask, o8_u yes, o8_u no) { return mask ? yes : no; }
O8_FN bool o8_any_lane(o8_mask mask) { return mask; }
O8_FN int o8_count(o8_mask mask) { return mask; }

#ifdef __MINGW32__
/* MinGW's fmaf() rounds several times. Here the product is exact, and the sum is rounded to odd,
 * which the rounding to a float then cannot tell from the exact one. */
static inline o8_f o8_fma(o8_f a, o8_f b, o8_f c) {
    double product = (double)a * b, sum = product + c, part = sum - product;
    double error = (product - (sum - part)) + (c - part);
    uint64_t bits;
    memcpy(&bits, &sum, sizeof bits);
    if (error < 0 || error > 0) bits = (bits - ((error < 0) != (sum < 0))) | 1;
    memcpy(&sum, &bits, sizeof sum);
    return (float)sum;
}
#else
O8_FN o8_f o8_fma(o8_f a, o8_f b, o8_f c) { return fmaf(a, b, c); }
#endif

O8_FN o8_f o8_lookup8(const float *table, o8_u index) { return table[index & 7]; }
O8_FN uint32_t o8_max_lane(o8_u x) { return x; }
O8_FN uint32_t o8_min_lane(o8_u x) { return x; }

#endif
