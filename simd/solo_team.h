/* A team of one CPU thread, and how it reaches memory. warp_team.h has the same vocabulary.
 *
 *   o8_fetch, o8_fetched   start on a chunk of `width`-byte elements; its bytes, padded with zeros
 *   o8_target, o8_commit   where to pack a chunk; finish storing it */
#ifndef O8_SIMD_SOLO_TEAM_H
#define O8_SIMD_SOLO_TEAM_H

#include <string.h>

enum { O8_TEAM = 1 };

O8_FN int o8_member(void) { return 0; }

O8_FN uint32_t o8_team_max(uint32_t value) { return value; }
O8_FN uint32_t o8_team_min(uint32_t value) { return value; }
O8_FN double o8_team_shift_down(double value, int distance) { return distance ? 0 : value; }

// NOLINTNEXTLINE(readability-non-const-parameter): the builtin writes through it
O8_FN void o8_atomic_add(uint64_t *counter, uint64_t amount) {
    __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
}

O8_FN void o8_assume_global(const void *address) { (void)address; }

/* Where a chunk lies in a tensor. */
typedef struct o8_place {
    int64_t at; /* its first element */
    int left; /* elements from there to the end of the block; fewer than a chunk at a ragged end */
    bool prefetches; /* o8_fetch() does, unless the caller sees to that */
} o8_place;

O8_FN o8_place o8_place_at(int64_t at, int left) { return (o8_place){at, left, true}; }
O8_FN o8_place o8_without_prefetch(o8_place place) {
    return (o8_place){place.at, place.left, false};
}

O8_FN o8_place o8_regular_place_at(int64_t at) { return o8_place_at(at, O8_CHUNK); }
O8_FN bool o8_has_elements(o8_place place) { return place.left > 0; }

/* Any address will do, so chunks stay where they are. */
O8_FN int o8_lead_of(const void *array, int width) {
    (void)array, (void)width;
    return 0;
}

O8_FN o8_place o8_rotated_place(int64_t block_at, int length, int offset, uint32_t lead) {
    (void)lead;
    return o8_place_at(block_at + offset, length - offset);
}

O8_FN int o8_offset_of_vector(o8_place place, int i) {
    (void)place;
    return i * O8_WIDTH;
}

#ifndef O8_NATIVE_PARTIAL_COPY
O8_FN void o8_copy_in(char *padded, const char *source, int width, int count) {
    memset(padded, 0, (size_t)O8_CHUNK * (size_t)width);
    memcpy(padded, source, (size_t)count * (size_t)width);
}

O8_FN void o8_copy_out(char *target, const char *padded, int width, int count) {
    memcpy(target, padded, (size_t)count * (size_t)width);
}
#endif

/* Whole chunks are used where they lie; only a ragged end passes through `padded`. */
typedef struct o8_staging {
    _Alignas(64) char padded[4 * O8_CHUNK];
} o8_staging;

/* The hardware's prefetch pauses at page ends and while a block is being written. These go to the
 * second level, which can wait for more lines at once than the first. */
enum { O8_PREFETCH_ELEMENTS = 3072 };

O8_FN bool o8_is_whole(o8_place place) {
    return O8_CHUNK == 1 || O8_LIKELY(place.left >= O8_CHUNK);
}

O8_FN void o8_prefetch(const void *address, int bytes_ahead) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie past the array
    __builtin_prefetch((const void *)((uintptr_t)address + (uintptr_t)bytes_ahead), 0, 2);
}

/* The chunk that lies O8_PREFETCH_ELEMENTS and `further` past element `at`. */
O8_FN void o8_prefetch_chunk(const void *array, int width, int64_t at, int further) {
    O8_UNROLL
    for (int line = 0; line < 4 * O8_CHUNK; line += 64)
        if (line < width * O8_CHUNK)
            o8_prefetch((const char *)array + at * width,
                        (O8_PREFETCH_ELEMENTS + further) * width + line);
}

O8_FN void o8_fetch(o8_staging *staging, const void *array, int width, o8_place place) {
    const char *source = (const char *)array + place.at * width;
    if (place.prefetches) o8_prefetch_chunk(array, width, place.at, 0);
    if (!o8_is_whole(place)) o8_copy_in(staging->padded, source, width, place.left);
}

O8_FN const void *o8_fetched(const o8_staging *staging, const void *array, int width,
                             o8_place place) {
    return o8_is_whole(place) ? (const char *)array + place.at * width : staging->padded;
}

O8_FN void *o8_target(o8_staging *staging, void *array, int width, o8_place place) {
    return o8_is_whole(place) ? (char *)array + place.at * width : staging->padded;
}

O8_FN void o8_commit(const o8_staging *staging, void *array, int width, o8_place place) {
    if (!o8_is_whole(place))
        o8_copy_out((char *)array + place.at * width, staging->padded, width, place.left);
}

#endif
