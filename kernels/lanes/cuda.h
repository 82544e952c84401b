/* CUDA: a thread has eight floats, and its bytes arrive in registers. */
#ifndef O8_LANES_CUDA_H
#define O8_LANES_CUDA_H

enum { O8_WIDTH = 1, O8_PACK = 8 };
#include "kernels/lanes/scalar.h"

/* Each hex digit of `selector` picks a byte of the result from a's (0 to 3) and b's (4 to 7). */
O8_FN uint32_t o8_pick_bytes(uint32_t a, uint32_t b, uint32_t selector) {
#ifdef __CUDACC__
    return __byte_perm(a, b, selector);
#else
    uint64_t both = (uint64_t)b << 32 | a;
    uint32_t result = 0;
    for (int i = 0; i < 4; i++)
        result |= (uint32_t)(both >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
    return result;
#endif
}

O8_FN o8_u o8_add_low16(o8_u a, o8_u b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    return __vadd2(a, b); /* one instruction from Hopper on, several before */
#else
    return o8_pick_bytes(a + b, a, 0x7610);
#endif
}

O8_FN void o8_unpack_u8(o8_u *lanes, const void *bytes) {
    O8_EACH_VECTOR (i)
        lanes[i] = o8_pick_bytes(((const uint32_t *)bytes)[i / 4], 0, 0x4440 + i % 4);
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

O8_FN void o8_pack_u8(void *bytes, const o8_u *lanes) {
    O8_UNROLL
    for (int i = 0; i < O8_PACK; i += 4)
        ((uint32_t *)bytes)[i / 4] =
            o8_pick_bytes(o8_pick_bytes(lanes[i], lanes[i + 1], 0x0040),
                          o8_pick_bytes(lanes[i + 2], lanes[i + 3], 0x0040), 0x5410);
}

O8_FN void o8_pack_high16(void *bytes, const o8_u *lanes) {
    O8_UNROLL
    for (int i = 0; i < O8_PACK; i += 2)
        ((uint32_t *)bytes)[i / 2] = o8_pick_bytes(lanes[i], lanes[i + 1], 0x7632);
}

O8_FN void o8_pack_u32(void *bytes, const o8_u *lanes) {
    O8_EACH_VECTOR (i) ((uint32_t *)bytes)[i] = lanes[i];
}

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define O8_NATIVE_F16
O8_FN void o8_unpack_f16(o8_f *lanes, const void *bytes) {
    O8_EACH_VECTOR (i) {
        uint32_t pair = ((const uint32_t *)bytes)[i / 2];
        lanes[i] = __half2float(__ushort_as_half((unsigned short)(pair >> (i % 2 * 16))));
    }
}

#define O8_NATIVE_F16_TRUNCATION
O8_FN void o8_pack_truncated_f16(void *bytes, const o8_f *lanes) {
    O8_UNROLL
    for (int i = 0; i < O8_PACK; i += 2)
        ((uint32_t *)bytes)[i / 2] =
            o8_pick_bytes(__half_as_ushort(__float2half_rz(lanes[i])),
                          __half_as_ushort(__float2half_rz(lanes[i + 1])), 0x5410);
}
#endif

#endif
