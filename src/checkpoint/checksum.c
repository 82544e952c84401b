#include "src/checkpoint/checkpoint.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

uint64_t o8_checksum(const void *data, size_t bytes, uint64_t seed) {
    return XXH3_64bits_withSeed(data, bytes, seed);
}
