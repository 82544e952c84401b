/* The lane types, which let rules and codecs be written once. The build picks one set for each
 * translation unit. Every operation is exact or correctly rounded, so all sets give the same bits.
 *
 * A block is worked on by a team: one CPU thread, or a warp or half of one. Each member takes
 * chunks of O8_PACK vectors, each of O8_WIDTH consecutive elements.
 *
 *   o8_f, o8_u, o8_mask    floats, uint32s and flags; C's operators work on the first two
 *   o8_splat[_u], o8_iota  a scalar in every lane; 0, 1, 2...
 *   o8_bits, o8_from_bits  reinterpret
 *   o8_to_float            from a signed integer
 *   o8_truncate            to a signed integer, towards zero
 *   o8_to_byte             likewise for o8_pack_u8, from under 256; negatives are stored as 0
 *   o8_fma, o8_sqrt
 *   o8_min, o8_max         not for zeros of opposite sign, nor NaN, except that min(NaN, b) is b
 *   o8_max_abs(a, x)       max(a, |x|) for a >= 0
 *   o8_min_u, o8_max_u
 *   o8_less[_i, _u]        on floats (false for NaN); on signed or unsigned integers
 *   o8_select[_u]          by a mask
 *   o8_any_lane, o8_count  of the lanes that a mask has
 *   o8_zero_where_zero     the second argument, or 0 where the first, which is under 2^31, is 0
 *   o8_add_low16           adds the low halves, which wrap; the second high half must be zero
 *   o8_low_half_times
 *   o8_lookup8             a table entry, by the low three bits of the index
 *   o8_zero_where_no_code  the same, for a byte and a positive float's bits
 *   o8_max_lane, o8_min_lane, o8_lane
 *   o8_fold_each           CPU: lane i gets the largest, or least, lane of vector i mod 4
 *   o8_computed_once       its argument, which nvcc may not take apart
 *   o8_add_squares         onto O8_WIDTH doubles, where squares are exact, so fused or not is alike
 *   o8_pack_*, o8_unpack_* a chunk to or from memory; 16-bit elements sit in the high halves
 *   o8_unpack_f16          where O8_NATIVE_F16 is defined
 *   o8_pack_truncated_f16  where O8_NATIVE_F16_TRUNCATION is
 *   o8_pack_nearest_bf16   where O8_NATIVE_BF16_ROUNDING is
 *   O8_BATCH               CPU: the blocks whose scales are chosen at once
 *   O8_ADDS_WITHIN_MIN_MAX 1 if min(a + b, c) is one instruction
 *
 * The f64 set has only what rules need. */
#ifndef O8_SIMD_LANES_H
#define O8_SIMD_LANES_H

#include "simd/inline.h"

#include <float.h>
#include <math.h>

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares the name */
#define O8_EACH_VECTOR(i)                                                                          \
    O8_UNROLL                                                                                      \
    for (int i = 0; (i) < O8_PACK; (i)++)
/* NOLINTEND(bugprone-macro-parentheses) */

#if defined(O8_LANES_AVX512)
#include "simd/avx512.h"
#elif defined(O8_LANES_AVX2)
#include "simd/avx2.h"
#elif defined(O8_LANES_NEON)
#include "simd/neon.h"
#elif defined(O8_LANES_F64)
#include "simd/f64.h"
#elif defined(O8_ON_CUDA)
#include "simd/cuda.h"
#else
#include "simd/portable.h"
#endif

#ifndef O8_LANES_F64
O8_FN o8_f o8_abs(o8_f x) { return o8_from_bits(o8_bits(x) & ~O8_SIGN_BIT); }

O8_FN o8_f o8_with_sign(o8_f magnitude, o8_u sign_in_top_bit) {
    return o8_from_bits(o8_bits(magnitude) | (sign_in_top_bit & O8_SIGN_BIT));
}

/* 1, -1, or a zero. */
O8_FN o8_f o8_sign(o8_f x) {
    const o8_f zero = o8_splat(0);
    return o8_with_sign(o8_select(o8_less(zero, o8_abs(x)), o8_splat(1), zero), o8_bits(x));
}
#endif

#ifndef O8_ADDS_WITHIN_MIN_MAX
#define O8_ADDS_WITHIN_MIN_MAX 0
#endif

enum { O8_CHUNK = O8_PACK * O8_WIDTH };

#ifdef O8_ON_CUDA
#include "simd/warp_team.h"
#else
#include "simd/solo_team.h"
#endif

#endif
