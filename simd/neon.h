/* AArch64 NEON. */
#ifndef O8_SIMD_NEON_H
#define O8_SIMD_NEON_H

#include <arm_neon.h>

enum { O8_WIDTH = 4, O8_PACK = 2 };
#include "simd/vector.h"

typedef o8_u o8_mask;

O8_FN o8_f o8_fma(o8_f a, o8_f b, o8_f c) { return vfmaq_f32(c, a, b); }
O8_FN o8_f o8_sqrt(o8_f x) { return vsqrtq_f32(x); }
/* vminnmq_f32() would keep a signalling NaN, which a weight may be. */
O8_FN o8_f o8_min(o8_f a, o8_f b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
O8_FN o8_f o8_max(o8_f a, o8_f b) { return vmaxq_f32(a, b); }
O8_FN o8_f o8_max_abs(o8_f a, o8_f x) { return vmaxq_f32(a, vabsq_f32(x)); }
O8_FN o8_u o8_min_u(o8_u a, o8_u b) { return vminq_u32(a, b); }
O8_FN o8_u o8_max_u(o8_u a, o8_u b) { return vmaxq_u32(a, b); }
O8_FN o8_mask o8_less(o8_f a, o8_f b) { return vcltq_f32(a, b); }
O8_FN o8_mask o8_less_i(o8_u a, o8_u b) { return vcltq_s32((int32x4_t)a, (int32x4_t)b); }
O8_FN o8_mask o8_less_u(o8_u a, o8_u b) { return vcltq_u32(a, b); }
O8_FN o8_u o8_zero_where_zero(o8_u test, o8_u x) { return vtstq_u32(test, test) & x; }
O8_FN o8_f o8_select(o8_mask mask, o8_f yes, o8_f no) { return vbslq_f32(mask, yes, no); }
O8_FN o8_u o8_select_u(o8_mask mask, o8_u yes, o8_u no) { return vbslq_u32(mask, yes, no); }
O8_FN bool o8_any_lane(o8_mask mask) { return vmaxvq_u32(mask) != 0; }
O8_FN int o8_count(o8_mask mask) { return -vaddvq_s32((int32x4_t)mask); }
O8_FN uint32_t o8_max_lane(o8_u x) { return vmaxvq_u32(x); }
O8_FN uint32_t o8_min_lane(o8_u x) { return vminvq_u32(x); }

O8_FN o8_u o8_fold_each(const o8_u *x, bool least) {
    return least ? vpminq_u32(vpminq_u32(x[0], x[1]), vpminq_u32(x[2], x[3]))
                 : vpmaxq_u32(vpmaxq_u32(x[0], x[1]), vpmaxq_u32(x[2], x[3]));
}

O8_FN o8_f o8_lookup8(const float *table, o8_u index) {
    uint8x16x2_t bytes = {{(uint8x16_t)vld1q_f32(table), (uint8x16_t)vld1q_f32(table + 4)}};
    return (o8_f)vqtbl2q_u8(bytes, (uint8x16_t)((index & 7U) * 0x04040404U + 0x03020100U));
}

O8_FN void o8_add_squares(double *sums, o8_f x) {
    float64x2_t low = vcvt_f64_f32(vget_low_f32(x));
    float64x2_t high = vcvt_high_f64_f32(x);
    vst1q_f64(sums, vfmaq_f64(vld1q_f64(sums), low, low));
    vst1q_f64(sums + 2, vfmaq_f64(vld1q_f64(sums + 2), high, high));
}

O8_FN void o8_unpack_u8(o8_u *lanes, const void *bytes) {
    uint16x8_t halves = vmovl_u8(vld1_u8((const uint8_t *)bytes));
    lanes[0] = vmovl_u16(vget_low_u16(halves));
    lanes[1] = vmovl_high_u16(halves);
}

O8_FN void o8_unpack_high16(o8_u *lanes, const void *bytes) {
    uint16x8_t halves = (uint16x8_t)vld1q_u8((const uint8_t *)bytes);
    lanes[0] = vshll_n_u16(vget_low_u16(halves), 16);
    lanes[1] = vshll_high_n_u16(halves, 16);
}

O8_FN void o8_unpack_f16(o8_f *lanes, const void *bytes) {
    float16x8_t halves = vreinterpretq_f16_u8(vld1q_u8((const uint8_t *)bytes));
    lanes[0] = vcvt_f32_f16(vget_low_f16(halves));
    lanes[1] = vcvt_high_f32_f16(halves);
}

O8_FN void o8_pack_u8(void *bytes, const o8_u *lanes) {
    uint16x8_t halves = vqmovun_high_s32(vqmovun_s32((int32x4_t)lanes[0]), (int32x4_t)lanes[1]);
    vst1_u8((uint8_t *)bytes, vmovn_u16(halves));
}

O8_FN void o8_pack_high16(void *bytes, const o8_u *lanes) {
    vst1q_u8((uint8_t *)bytes, (uint8x16_t)vuzp2q_u16((uint16x8_t)lanes[0], (uint16x8_t)lanes[1]));
}

#endif
