/* AVX2 with FMA and F16C. */
#ifndef O8_SIMD_AVX2_H
#define O8_SIMD_AVX2_H

#include <immintrin.h>

enum { O8_WIDTH = 8, O8_PACK = 4 };
#include "simd/vector.h"

typedef o8_u o8_mask;

O8_FN o8_f o8_fma(o8_f a, o8_f b, o8_f c) { return _mm256_fmadd_ps(a, b, c); }
O8_FN o8_f o8_sqrt(o8_f x) { return _mm256_sqrt_ps(x); }
O8_FN o8_f o8_min(o8_f a, o8_f b) { return _mm256_min_ps(a, b); }
O8_FN o8_f o8_max(o8_f a, o8_f b) { return _mm256_max_ps(a, b); }
O8_FN o8_f o8_max_abs(o8_f a, o8_f x) { return o8_max(a, (o8_f)((o8_u)x & ~O8_SIGN_BIT)); }
O8_FN o8_u o8_min_u(o8_u a, o8_u b) { return (o8_u)_mm256_min_epu32((__m256i)a, (__m256i)b); }
O8_FN o8_u o8_max_u(o8_u a, o8_u b) { return (o8_u)_mm256_max_epu32((__m256i)a, (__m256i)b); }
O8_FN o8_mask o8_less(o8_f a, o8_f b) { return (o8_u)(a < b); }
O8_FN o8_mask o8_less_i(o8_u a, o8_u b) { return (o8_u)((o8_i)a < (o8_i)b); }
O8_FN o8_mask o8_less_u(o8_u a, o8_u b) { return (o8_u)(a < b); }
O8_FN o8_u o8_zero_where_zero(o8_u test, o8_u x) {
    return (o8_u)_mm256_sign_epi32((__m256i)x, (__m256i)test);
}
O8_FN o8_u o8_select_u(o8_mask mask, o8_u yes, o8_u no) { return (mask & yes) | (~mask & no); }
O8_FN bool o8_any_lane(o8_mask mask) { return _mm256_movemask_ps((__m256)mask) != 0; }
O8_FN int o8_count(o8_mask mask) { return __builtin_popcount(_mm256_movemask_ps((__m256)mask)); }

O8_FN o8_f o8_select(o8_mask mask, o8_f yes, o8_f no) {
    return (o8_f)o8_select_u(mask, (o8_u)yes, (o8_u)no);
}

O8_FN o8_f o8_lookup8(const float *table, o8_u index) {
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)index);
}

O8_FN uint32_t o8_max_lane(o8_u x) {
    x = o8_max_u(x, (o8_u)_mm256_permute4x64_epi64((__m256i)x, 0x4e));
    x = o8_max_u(x, (o8_u)_mm256_shuffle_epi32((__m256i)x, 0x4e));
    return o8_max_u(x, (o8_u)_mm256_shuffle_epi32((__m256i)x, 0xb1))[0];
}

O8_FN uint32_t o8_min_lane(o8_u x) { return ~o8_max_lane(~x); }

O8_FN __m256i o8_fold(__m256i a, __m256i b, bool least) {
    return least ? _mm256_min_epu32(a, b) : _mm256_max_epu32(a, b);
}

O8_FN o8_u o8_fold_each(const o8_u *x, bool least) {
    const __m256i *v = (const __m256i *)x;
    __m256i a =
        o8_fold(_mm256_unpacklo_epi32(v[0], v[1]), _mm256_unpackhi_epi32(v[0], v[1]), least);
    __m256i b =
        o8_fold(_mm256_unpacklo_epi32(v[2], v[3]), _mm256_unpackhi_epi32(v[2], v[3]), least);
    a = o8_fold(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b), least);
    return (o8_u)o8_fold(a, _mm256_permute4x64_epi64(a, 0x4e), least);
}

O8_FN void o8_add_squares(double *sums, o8_f x) {
    __m256d low = _mm256_cvtps_pd(_mm256_castps256_ps128(x));
    __m256d high = _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1));
    _mm256_storeu_pd(sums, _mm256_fmadd_pd(low, low, _mm256_loadu_pd(sums)));
    _mm256_storeu_pd(sums + 4, _mm256_fmadd_pd(high, high, _mm256_loadu_pd(sums + 4)));
}

O8_FN void o8_unpack_u8(o8_u *lanes, const void *bytes) {
    O8_EACH_VECTOR (i)
        lanes[i] =
            (o8_u)_mm256_cvtepu8_epi32(_mm_loadu_si64((const uint8_t(*)[O8_WIDTH])bytes + i));
}

O8_FN void o8_unpack_high16(o8_u *lanes, const void *bytes) {
    /* Both halves of the register get all eight elements, and each picks its four. */
    __m256i to_high_halves = (__m256i)(o8_iota() * 0x02020000U + 0x01008080U);
    O8_EACH_VECTOR (i) {
        __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i_u *)bytes + i));
        lanes[i] = (o8_u)_mm256_shuffle_epi8(twice, to_high_halves);
    }
}

O8_FN void o8_unpack_f16(o8_f *lanes, const void *bytes) {
    O8_EACH_VECTOR (i) lanes[i] = _mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u *)bytes + i));
}

#define O8_NATIVE_F16_TRUNCATION
O8_FN void o8_pack_truncated_f16(void *bytes, const o8_f *lanes) {
    O8_EACH_VECTOR (i)
        _mm_storeu_si128((__m128i_u *)bytes + i, _mm256_cvtps_ph(lanes[i], _MM_FROUND_TO_ZERO));
}

O8_FN void o8_pack_u8(void *bytes, const o8_u *lanes) {
    __m256i first = _mm256_packus_epi32((__m256i)lanes[0], (__m256i)lanes[1]);
    __m256i second = _mm256_packus_epi32((__m256i)lanes[2], (__m256i)lanes[3]);
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256(bytes,
                        _mm256_permutevar8x32_epi32(_mm256_packus_epi16(first, second), order));
}

O8_FN void o8_pack_high16(void *bytes, const o8_u *lanes) {
    for (int i = 0; i < O8_PACK; i += 2) {
        __m256i halves =
            _mm256_packus_epi32((__m256i)(lanes[i] >> 16), (__m256i)(lanes[i + 1] >> 16));
        _mm256_storeu_si256((__m256i_u *)bytes + i / 2, _mm256_permute4x64_epi64(halves, 0xd8));
    }
}

#endif
