// Which elements of a block a thread takes, so that its accesses are wide and coalesced.
#ifndef O8_CUDA_LAYOUT_CUH
#define O8_CUDA_LAYOUT_CUH

#include "kernels/cuda/kernels.cuh"
#include "kernels/phases/cursor.h"

// For aligned arrays with rows of whole chunks: where the thread's first chunk starts in a block.
// Eight floats take two accesses, and each would write half of every sector. So where floats are
// written, eight threads' chunks are `interleaved`: all their first halves, and then the second.
O8_FN int o8_regular_start(bool interleaved) {
    int in_group = o8_thread_in_team() % (O8_CUDA_INTERLEAVED / O8_CHUNK);
    return o8_chunk_offset(0) - (interleaved ? in_group * O8_HALF_CHUNK : 0);
}

// Counted from that start, which has `left` elements of the block after it.
O8_FN o8_position o8_regular_position(int left, int chunk, bool interleaved) {
    int offset = chunk * O8_TEAM * O8_CHUNK;
    return {offset, left - offset, true, interleaved ? O8_CUDA_INTERLEAVED / 2 : O8_HALF_CHUNK, 0};
}

O8_FN void o8_prefetch(const void *array, int width, int64_t at) {
    o8_assume_global(array);
    asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(array) + at * width));
}

#endif
