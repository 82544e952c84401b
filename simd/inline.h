/* How shared code is declared, for a C compiler and for nvcc. */
#ifndef O8_SIMD_INLINE_H
#define O8_SIMD_INLINE_H

#include <stdbool.h>
#include <stdint.h>

/* O8_FN is always inlined, so that a kernel's constant arguments fold its switches away.
 * O8_HOOK_FN is for functions that are reached through a constant pointer, and O8_HOST_FN for those
 * that launch code calls too. */
#ifdef __CUDACC__
#define O8_FN static __device__ __forceinline__
#define O8_HOOK_FN static __device__ __forceinline__
#define O8_HOST_FN static __host__ __device__ __forceinline__
#define O8_TABLE static __device__ const
#else
#define O8_FN static inline __attribute__((always_inline))
#define O8_HOOK_FN static inline
#define O8_HOST_FN static inline
#define O8_TABLE static const
#endif

#if defined(__CUDACC__) || defined(__clang__)
#define O8_UNROLL _Pragma("unroll")
#define O8_NO_UNROLL _Pragma("unroll 1")
#else
#define O8_UNROLL _Pragma("GCC unroll 16")
#define O8_NO_UNROLL _Pragma("GCC unroll 1")
#endif

#ifdef __CUDACC__
#define O8_UNROLL_4_ON_CUDA _Pragma("unroll 4")
#else
#define O8_UNROLL_4_ON_CUDA
#endif

#ifdef __cplusplus
#define O8_ZERO                                                                                    \
    {}
#else
#define O8_ZERO                                                                                    \
    { 0 }
#endif

#define O8_LIKELY(condition) __builtin_expect(!!(condition), 1)

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "optim8 stores its state little-endian"
#endif

O8_FN uint32_t o8_float_bits(float value) {
#ifdef __CUDACC__
    return __float_as_uint(value);
#else
    uint32_t bits;
    __builtin_memcpy(&bits, &value, sizeof bits);
    return bits;
#endif
}

O8_FN float o8_bits_float(uint32_t bits) {
#ifdef __CUDACC__
    return __uint_as_float(bits);
#else
    float value;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
#endif
}

#define O8_SIGN_BIT 0x80000000U
#define O8_ONE_BITS 0x3f800000U
#define O8_INFINITY_BITS 0x7f800000U
#define O8_GPU_NAN_BITS 0x7fffffffU

/* On CUDA a chunk of bytes is one access of 8, and wider elements go 16 bytes at a time. */
O8_HOST_FN bool o8_suits_vector_access(uintptr_t address, int width) {
    return address % (width == 1 ? 8 : 16) == 0;
}

#endif
