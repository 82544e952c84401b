/* xxHash takes its vector width from the compiler's flags, and on x86 this file gets AVX2. */
#include "src/checkpoint/checkpoint.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

uint64_t o8_checksum_avx2(const void *data, size_t bytes, uint64_t seed) {
    return XXH3_64bits_withSeed(data, bytes, seed);
}
