/* Portable C, one element at a time. */
#ifndef O8_SIMD_PORTABLE_H
#define O8_SIMD_PORTABLE_H

#include <string.h>

enum { O8_WIDTH = 1, O8_PACK = 1, O8_BATCH = 1 };
#include "simd/scalar.h"

O8_FN o8_u o8_to_byte(o8_f x) { return x > 0 ? (uint32_t)x : 0; }
O8_FN void o8_add_squares(double *sums, o8_f x) { *sums += (double)x * (double)x; }
O8_FN o8_f o8_min(o8_f a, o8_f b) { return a < b ? a : b; }
O8_FN o8_f o8_max(o8_f a, o8_f b) { return a > b ? a : b; }
O8_FN o8_f o8_max_abs(o8_f a, o8_f x) { return o8_max(a, fabsf(x)); }
O8_FN o8_u o8_fold_each(const o8_u *x, bool least) {
    (void)least;
    return *x;
}

O8_FN o8_u o8_add_low16(o8_u a, o8_u b) { return (a & 0xffff0000U) | ((a + b) & 0xffffU); }

O8_FN void o8_unpack_u8(o8_u *lanes, const void *bytes) { *lanes = *(const uint8_t *)bytes; }
O8_FN void o8_unpack_u32(o8_u *lanes, const void *bytes) { memcpy(lanes, bytes, sizeof *lanes); }
O8_FN void o8_pack_u8(void *bytes, const o8_u *lanes) { *(uint8_t *)bytes = (uint8_t)*lanes; }
O8_FN void o8_pack_u32(void *bytes, const o8_u *lanes) { memcpy(bytes, lanes, sizeof *lanes); }

O8_FN void o8_unpack_high16(o8_u *lanes, const void *bytes) {
    uint16_t half;
    memcpy(&half, bytes, sizeof half);
    *lanes = (uint32_t)half << 16;
}

O8_FN void o8_pack_high16(void *bytes, const o8_u *lanes) {
    uint16_t half = (uint16_t)(*lanes >> 16);
    memcpy(bytes, &half, sizeof half);
}

#endif
