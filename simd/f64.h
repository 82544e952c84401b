/* One double a lane. */
#ifndef O8_SIMD_F64_H
#define O8_SIMD_F64_H

enum { O8_WIDTH = 1, O8_PACK = 8 };
#define O8_REAL_MAX DBL_MAX

typedef double o8_f;
typedef bool o8_mask;

O8_FN o8_f o8_splat(double value) { return value; }
/* Unfused everywhere: there are bits to spare, and baseline x86 has no such instruction. */
O8_FN o8_f o8_fma(o8_f a, o8_f b, o8_f c) { return a * b + c; }
O8_FN o8_f o8_sqrt(o8_f x) { return sqrt(x); }
O8_FN o8_f o8_min(o8_f a, o8_f b) { return a < b ? a : b; }
O8_FN o8_f o8_max(o8_f a, o8_f b) { return a > b ? a : b; }
O8_FN o8_f o8_sign(o8_f x) { return (x > 0) - (x < 0); }
O8_FN o8_mask o8_less(o8_f a, o8_f b) { return a < b; }
O8_FN o8_f o8_select(o8_mask mask, o8_f yes, o8_f no) { return mask ? yes : no; }

#endif
