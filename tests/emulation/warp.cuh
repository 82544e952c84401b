// Stands in for kernels/cuda/device/warp.cuh. All 32 lanes must make the same call: if one exits or
// calls another collective while the rest wait, the process aborts.
#ifndef O8_EMULATION_WARP_CUH
#define O8_EMULATION_WARP_CUH

#include <cuda_runtime.h>

#include <cstdint>

// As with CUB, lane 0 gets the result. The others get garbage.
uint32_t o8_warp_max(uint32_t value);
uint32_t o8_warp_min(uint32_t value);

// Every lane gets lane 0's value.
uint32_t o8_warp_broadcast(uint32_t value);

// Lane i gets the value of lane i + distance, or its own if there is no such lane.
double o8_warp_shift_down(double value, int distance);

#endif
