/* Roots and quotients, which are IEEE's on every back end.
 *
 * nvcc wraps each one in a range check, a branch and a call, which serialises a thread's elements,
 * and zero takes the call. Given a watch, CUDA runs the short sequences alone and notes their
 * operands' range. The caller asks o8_stayed_in_range() once for a chunk, and if need be starts
 * over with a NULL watch. The CPU needs none of this. */
#ifndef O8_SIMD_ROOTS_H
#define O8_SIMD_ROOTS_H

#include "simd/lanes.h"

#if defined(O8_ON_CUDA) && !defined(O8_LANES_F64)

/* nvcc's own sequence, except that the estimate is of a sum, which makes zero exact. Exact for zero
 * and for finite x from 2^-100 on, where the sum is x. */
O8_FN float o8_short_root(float x) {
    float estimate;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x + FLT_MIN));
    float root = x * estimate;
    return fmaf(fmaf(-root, root, x), 0.5F * estimate, root);
}

/* nvcc's own sequence, with the remainder negated so that -0 stays. Exact while nothing underflows
 * or overflows: b is from 2^-126 to 2^126, a is zero or at least 2^-100, and the result is zero
 * or from 2^-125 to 2^127. */
O8_FN float o8_moderate_quotient(float a, float b) {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(b));
    reciprocal = fmaf(reciprocal, fmaf(-b, reciprocal, 1), reciprocal);
    float quotient = a * reciprocal;
    return fmaf(-reciprocal, fmaf(b, quotient, -a), quotient);
}

/* A key is one less than a magnitude's bits, so that zero's is the largest. */
typedef struct o8_watch {
    uint32_t least_root_key, largest_root, least_numerator_key;
    float largest_quotient;
} o8_watch;

O8_FN o8_watch o8_new_watch(void) { return {UINT32_MAX, 0, UINT32_MAX, 0}; }

O8_FN float o8_root(o8_watch *watch, float x) {
    if (!watch) return sqrtf(x);
    float root = o8_short_root(x);
    watch->largest_root = o8_max_u(watch->largest_root, o8_bits(root));
    watch->least_root_key = o8_min_u(watch->least_root_key, o8_bits(root) - 1);
    return root;
}

/* x / (root + eps), where `root` is from o8_root() and eps is at least O8_SMALLEST_EPS. */
O8_FN float o8_quotient(o8_watch *watch, float x, float root, float eps) {
    if (!watch) return x / (root + eps);
    float quotient = o8_moderate_quotient(x, root + eps);
    watch->least_numerator_key = o8_min_u(watch->least_numerator_key, 2 * o8_bits(x) - 1);
    watch->largest_quotient = o8_max_abs(watch->largest_quotient, quotient);
    return quotient;
}

/* A root of less than 2^-100 comes out positive and under 2^-49. Infinite and negative operands,
 * and overflow, give NaN, which both maxima keep. */
O8_FN bool o8_stayed_in_range(const o8_watch *watch, float eps) {
    float largest_divisor = o8_from_bits(watch->largest_root) + eps;
    return (watch->least_root_key >= o8_bits(0x1p-49F)) & (largest_divisor <= 0x1p25F) &
           (watch->least_numerator_key >= 2 * o8_bits(0x1p-100F)) &
           (watch->largest_quotient <= FLT_MAX);
}

#else

typedef struct o8_watch {
    char unused;
} o8_watch;

O8_FN o8_watch o8_new_watch(void) { return (o8_watch){0}; }

O8_FN o8_f o8_moderate_quotient(o8_f a, o8_f b) { return a / b; }

O8_FN o8_f o8_root(const o8_watch *watch, o8_f x) {
    (void)watch;
    return o8_sqrt(x);
}

O8_FN o8_f o8_quotient(const o8_watch *watch, o8_f x, o8_f root, o8_f eps) {
    (void)watch;
    return x / (root + eps);
}

O8_FN bool o8_stayed_in_range(const o8_watch *watch, o8_f eps) {
    (void)watch, (void)eps;
    return true;
}

#endif

#endif
