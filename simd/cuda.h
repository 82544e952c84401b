/* CUDA: a thread's chunk is eight floats, and its bytes arrive in registers. */
#ifndef O8_SIMD_CUDA_H
#define O8_SIMD_CUDA_H

#include <cuda_fp16.h>

enum { O8_WIDTH = 1, O8_PACK = 8 };
#include "simd/scalar.h"

O8_FN o8_u o8_to_byte(o8_f x) { return (uint32_t)__float2int_rz(x); } /* packing saturates */
O8_FN void o8_add_squares(double *sums, o8_f x) { *sums = fma((double)x, (double)x, *sums); }
O8_FN o8_f o8_min(o8_f a, o8_f b) { return fminf(a, b); }
O8_FN o8_f o8_max(o8_f a, o8_f b) { return fmaxf(a, b); }

/* It keeps a NaN, which roots.h relies on. */
O8_FN o8_f o8_max_abs(o8_f a, o8_f x) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(fabsf(x)));
    return a;
#else
    return o8_from_bits(o8_max_u(o8_bits(a), o8_bits(x) & ~O8_SIGN_BIT));
#endif
}

O8_FN o8_u o8_add_low16(o8_u a, o8_u b) {
#if __CUDA_ARCH__ >= 900
    return __vadd2(a, b); /* one instruction from Hopper on, several before */
#else
    return __byte_perm(a + b, a, 0x7610);
#endif
}

O8_FN o8_u o8_low_half_times(o8_u x, uint8_t factor) { return __dp2a_lo(x, uint32_t{factor}, 0U); }

O8_FN uint32_t o8_lane(const o8_u *x, int) { return *x; }

/* nvcc would otherwise take a block's constant apart again, and pay for that in every element. */
O8_FN o8_u o8_computed_once(o8_u x) {
    asm("" : "+r"(x));
    return x;
}

/* A code's negative is above all floats' bits, unless it is zero. Thread blocks have one dimension,
 * and only from a zero that it does not know will the assembler subtract within the minimum. */
O8_FN o8_u o8_zero_where_no_code(o8_u code, o8_u bits) {
    uint32_t zero;
    asm("mov.u32 %0, %%tid.y;" : "=r"(zero));
    return o8_min_u(bits, zero - code);
}

#if __CUDA_ARCH__ >= 900
#define O8_ADDS_WITHIN_MIN_MAX 1
#endif

O8_FN void o8_unpack_u8(o8_u *lanes, const void *bytes) {
    O8_EACH_VECTOR (i) lanes[i] = __byte_perm(((const uint32_t *)bytes)[i / 4], 0, 0x4440 + i % 4);
}

O8_FN void o8_unpack_high16(o8_u *lanes, const void *bytes) {
    O8_EACH_VECTOR (i) {
        uint32_t pair = ((const uint32_t *)bytes)[i / 2];
        lanes[i] = i % 2 ? pair & 0xffff0000U : pair << 16;
    }
}

O8_FN void o8_unpack_u32(o8_u *lanes, const void *bytes) {
    O8_EACH_VECTOR (i) lanes[i] = ((const uint32_t *)bytes)[i];
}

/* Shifts two saturated bytes in below `above`. With the conversions before it, that is one F2IP. */
O8_FN uint32_t o8_pack_two_bytes(uint32_t above, o8_u high, o8_u low) {
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(above) : "r"(high), "r"(low));
    return above;
}

O8_FN void o8_pack_u8(void *bytes, const o8_u *lanes) {
    O8_UNROLL
    for (int i = 0; i < O8_PACK; i += 4)
        ((uint32_t *)bytes)[i / 4] = o8_pack_two_bytes(
            o8_pack_two_bytes(0, lanes[i + 3], lanes[i + 2]), lanes[i + 1], lanes[i]);
}

O8_FN void o8_pack_high16(void *bytes, const o8_u *lanes) {
    O8_UNROLL
    for (int i = 0; i < O8_PACK; i += 2)
        ((uint32_t *)bytes)[i / 2] = __byte_perm(lanes[i], lanes[i + 1], 0x7632);
}

O8_FN void o8_pack_u32(void *bytes, const o8_u *lanes) {
    O8_EACH_VECTOR (i) ((uint32_t *)bytes)[i] = lanes[i];
}

#if __CUDA_ARCH__ >= 800
#define O8_NATIVE_BF16_ROUNDING
O8_FN void o8_pack_nearest_bf16(void *bytes, const o8_f *lanes) {
    O8_UNROLL
    for (int i = 0; i < O8_PACK; i += 2) {
        uint32_t pair;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(lanes[i + 1]), "f"(lanes[i]));
        ((uint32_t *)bytes)[i / 2] = __vmins2(pair, 0x7fc07fc0U); /* its NaN is 0x7fff */
    }
}
#endif

#define O8_NATIVE_F16
O8_FN void o8_unpack_f16(o8_f *lanes, const void *bytes) {
    O8_EACH_VECTOR (i) {
        uint32_t pair = ((const uint32_t *)bytes)[i / 2];
        lanes[i] = __half2float(__ushort_as_half((unsigned short)(pair >> (i % 2 * 16))));
    }
}

O8_FN uint32_t o8_truncate_to_f16_pair(float high, float low) {
#if __CUDA_ARCH__ >= 800
    uint32_t pair;
    asm("cvt.rz.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return __byte_perm(__half_as_ushort(__float2half_rz(low)),
                       __half_as_ushort(__float2half_rz(high)), 0x5410);
#endif
}

#define O8_NATIVE_F16_TRUNCATION
O8_FN void o8_pack_truncated_f16(void *bytes, const o8_f *lanes) {
    O8_UNROLL
    for (int i = 0; i < O8_PACK; i += 2)
        ((uint32_t *)bytes)[i / 2] = o8_truncate_to_f16_pair(lanes[i + 1], lanes[i]);
}

#endif
