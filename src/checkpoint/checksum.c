#include "src/checkpoint/checkpoint.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

uint64_t o8_checksum(const void *data, size_t bytes, uint64_t seed) {
#ifdef O8_HAVE_CHECKSUM_AVX2
    if (__builtin_cpu_supports("avx2")) return o8_checksum_avx2(data, bytes, seed);
#endif
    return XXH3_64bits_withSeed(data, bytes, seed);
}
