/* A team of one CPU thread, and how it reaches memory. warp_team.h has the same vocabulary.
 *
 *   o8_fetch               the bytes of a chunk of `width`-byte elements, padded with zeros
 *   o8_target, o8_commit   where to pack a chunk; finish storing it */
#ifndef O8_LANES_SOLO_TEAM_H
#define O8_LANES_SOLO_TEAM_H

#include "kernels/lanes/place.h"

#include <string.h>

enum { O8_TEAM = 1 };

O8_FN int o8_member(void) { return 0; }

/* Keeps the compiler from moving a reduction down to its first use, which would wait for it. */
O8_FN uint32_t o8_computed_here(uint32_t value) {
    if (O8_WIDTH > 1) __asm__ volatile("" : "+r"(value) : : "memory");
    return value;
}

O8_FN uint32_t o8_team_max(uint32_t value) { return o8_computed_here(value); }
O8_FN uint32_t o8_team_min(uint32_t value) { return o8_computed_here(value); }
O8_FN double o8_team_shift_down(double value, int distance) { return distance ? 0 : value; }

// NOLINTNEXTLINE(readability-non-const-parameter): the builtin writes through it
O8_FN void o8_atomic_add(uint64_t *counter, uint64_t amount) {
    __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
}

#ifndef O8_NATIVE_PARTIAL_COPY
O8_FN void o8_copy_in(char *padded, int capacity, const char *source, int bytes) {
    memset(padded, 0, (size_t)capacity);
    memcpy(padded, source, (size_t)bytes);
}

O8_FN void o8_copy_out(char *target, const char *padded, int bytes) {
    memcpy(target, padded, (size_t)bytes);
}
#endif

/* Whole chunks are used where they lie; only a ragged end passes through here. */
typedef struct o8_staging {
    _Alignas(64) char padded[4 * O8_CHUNK];
} o8_staging;

/* The hardware's prefetch pauses at page ends and while a block is being encoded. */
enum { O8_PREFETCH_ELEMENTS = 1024 };

O8_FN bool o8_is_whole(o8_place place) {
    return O8_CHUNK == 1 || place.regular || O8_LIKELY(place.left >= O8_CHUNK);
}

O8_FN void o8_prefetch(const void *address, int bytes_ahead) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie past the array
    __builtin_prefetch((const void *)((uintptr_t)address + (uintptr_t)bytes_ahead));
}

O8_FN const void *o8_fetch(o8_staging *staging, const void *array, int width, o8_place place) {
    const char *source = (const char *)array + place.at * width;
    O8_UNROLL
    for (int line = 0; line < 4 * O8_CHUNK; line += 64)
        if (line < width * O8_CHUNK) o8_prefetch(source, O8_PREFETCH_ELEMENTS * width + line);
    if (o8_is_whole(place)) return source;
    o8_copy_in(staging->padded, O8_CHUNK * width, source, place.left * width);
    return staging->padded;
}

O8_FN const uint32_t *o8_fetch_scales(const uint32_t *scales) {
    o8_prefetch(scales, 128);
    return scales;
}

O8_FN void *o8_target(o8_staging *staging, void *array, int width, o8_place place) {
    return o8_is_whole(place) ? (char *)array + place.at * width : staging->padded;
}

O8_FN void o8_commit(const o8_staging *staging, void *array, int width, o8_place place) {
    if (!o8_is_whole(place))
        o8_copy_out((char *)array + place.at * width, staging->padded, place.left * width);
}

#endif
