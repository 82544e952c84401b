/* What the vector instruction sets share, in GCC's vector extension. Follows O8_WIDTH. */
#ifndef O8_SIMD_VECTOR_H
#define O8_SIMD_VECTOR_H

#include <string.h>

enum { O8_BATCH = O8_WIDTH < 8 ? O8_WIDTH : 8 };

#define O8_REAL_MAX FLT_MAX
#define O8_NATIVE_F16

typedef float o8_f __attribute__((vector_size(4 * O8_WIDTH)));
typedef uint32_t o8_u __attribute__((vector_size(4 * O8_WIDTH)));
typedef int32_t o8_i __attribute__((vector_size(4 * O8_WIDTH)));
typedef uint16_t o8_halves __attribute__((vector_size(4 * O8_WIDTH)));
typedef uint32_t o8_unaligned_u __attribute__((vector_size(4 * O8_WIDTH), may_alias, aligned(1)));

O8_FN o8_u o8_splat_u(uint32_t value) { return (o8_u){0} + value; }
O8_FN o8_f o8_splat(float value) { return value - (o8_f){0}; }
O8_FN o8_u o8_bits(o8_f x) { return (o8_u)x; }
O8_FN o8_f o8_from_bits(o8_u x) { return (o8_f)x; }
O8_FN o8_f o8_to_float(o8_u x) { return __builtin_convertvector((o8_i)x, o8_f); }
O8_FN o8_u o8_truncate(o8_f x) { return (o8_u) __builtin_convertvector(x, o8_i); }
O8_FN o8_u o8_to_byte(o8_f x) { return o8_truncate(x); } /* packing saturates */
O8_FN o8_u o8_add_low16(o8_u a, o8_u b) { return (o8_u)((o8_halves)a + (o8_halves)b); }

O8_FN o8_u o8_iota(void) {
    static const uint32_t counting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const o8_unaligned_u *)counting;
}

O8_FN void o8_unpack_u32(o8_u *lanes, const void *bytes) {
    O8_EACH_VECTOR (i) lanes[i] = ((const o8_unaligned_u *)bytes)[i];
}

O8_FN void o8_pack_u32(void *bytes, const o8_u *lanes) {
    O8_EACH_VECTOR (i) ((o8_unaligned_u *)bytes)[i] = lanes[i];
}

#endif
