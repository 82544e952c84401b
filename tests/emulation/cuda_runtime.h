/* What nvcc adds to C++, as far as this project's kernels use it. */
#ifndef O8_EMULATION_CUDA_RUNTIME_H
#define O8_EMULATION_CUDA_RUNTIME_H

#include "cuda_runtime_api.h"

#ifdef __cplusplus

/* NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's */
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __grid_constant__
/* NOLINTEND(bugprone-reserved-identifier) */

/* With CUDA's alignment, so that UBSan reports the vector accesses that would fault on a GPU. */
struct __attribute__((may_alias, aligned(8))) uint2 {
    unsigned x, y;
};
struct __attribute__((may_alias, aligned(16))) uint4 {
    unsigned x, y, z, w;
};

struct uint3 {
    unsigned x, y, z;
};
inline thread_local uint3 threadIdx, blockIdx, blockDim, gridDim;

inline unsigned long long atomicAdd(unsigned long long *address, unsigned long long value) {
    return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}

template <class T> cudaError_t cudaMalloc(T **pointer, size_t bytes) {
    return cudaMalloc(reinterpret_cast<void **>(pointer), bytes);
}

#endif
#endif
