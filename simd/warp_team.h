/* A team of CUDA threads, which is a warp or half of one, and how it reaches memory. solo_team.h
 * explains the vocabulary. Staging lives in registers, so it is only ever indexed by constants. */
#ifndef O8_SIMD_WARP_TEAM_H
#define O8_SIMD_WARP_TEAM_H

#include "simd/warp.cuh"

#ifndef O8_TEAM_THREADS
#define O8_TEAM_THREADS 32
#endif

enum { O8_TEAM = O8_TEAM_THREADS, O8_HALF_CHUNK = O8_CHUNK / 2 };

static_assert(O8_TEAM == 16 || O8_TEAM == 32);

O8_FN int o8_member(void) { return (int)(threadIdx.x % O8_TEAM); }

/* The whole warp calls these. */
O8_FN uint32_t o8_team_max(uint32_t value) {
    return O8_TEAM == 32 ? o8_warp_reduce<o8_maximum>(value)
                         : o8_half_warp_reduce<o8_maximum>(value, 0);
}

O8_FN uint32_t o8_team_min(uint32_t value) {
    return O8_TEAM == 32 ? o8_warp_reduce<o8_minimum>(value)
                         : o8_half_warp_reduce<o8_minimum>(value, ~0U);
}

O8_FN double o8_team_shift_down(double value, int distance) {
    return o8_warp_shift_down(value, distance);
}

/* Pointers that come out of the table would otherwise be treated as generic addresses. */
O8_FN void o8_assume_global(const void *address) { __builtin_assume(__isGlobal(address)); }

O8_FN void o8_atomic_add(uint64_t *counter, uint64_t amount) {
    o8_assume_global(counter);
    atomicAdd((unsigned long long *)counter, (unsigned long long)amount);
}

/* Where a chunk lies in a tensor. Usually its eight elements follow `at`. */
typedef struct o8_place {
    int64_t at;
    int left;     /* elements from `at` to the end of the block */
    bool regular; /* known when compiling to be whole, and aligned to its accesses */
    int gap;      /* a regular chunk's second half starts this many elements after its first */
    int wrapped;  /* this many of the first elements lie before the block, and stand for its last */
} o8_place;

O8_FN o8_place o8_place_at(int64_t at, int left) { return {at, left, false, O8_HALF_CHUNK, 0}; }

O8_FN o8_place o8_regular_place_at(int64_t at) { return {at, O8_CHUNK, true, O8_HALF_CHUNK, 0}; }
O8_FN bool o8_has_elements(o8_place place) { return place.left > place.wrapped; }

/* The elements between an aligned address and the array. */
O8_FN int o8_lead_of(const void *array, int width) { return (int)((uintptr_t)array % 16) / width; }

/* For a block that starts `lead` elements past an aligned address. All chunks move back to aligned
 * addresses, and the first thread takes the block's last elements in place of those before it. Only
 * that thread, and the one at a row's end, go element by element. */
O8_FN o8_place o8_rotated_place(int64_t block_at, int length, int offset, uint32_t lead) {
    offset -= (int)(lead % O8_CHUNK);
    return {block_at + offset, length - offset, false, O8_HALF_CHUNK, max(-offset, 0)};
}

O8_FN int o8_offset_of_vector(o8_place place, int i) {
    if (i < place.wrapped) return i + O8_BLOCK_SIZE;
    return i / O8_HALF_CHUNK * place.gap + i % O8_HALF_CHUNK;
}

O8_FN bool o8_is_whole(o8_place place) {
    return place.regular ||
           place.left >= (place.wrapped ? O8_BLOCK_SIZE + place.wrapped : int{O8_CHUNK});
}

O8_FN bool o8_fits_vector_access(const char *address, int width, o8_place place) {
    bool aligned = o8_suits_vector_access((uintptr_t)address, width);
    return place.regular || ((place.left >= O8_CHUNK) & !place.wrapped & aligned);
}

typedef struct o8_staging {
    uint32_t word[O8_CHUNK];
} o8_staging;

/* One access of 1, 2 or 4 words. */
O8_FN void o8_load_words(uint32_t *word, const char *source, int count) {
    if (count == 4) {
        uint4 quad = *(const uint4 *)source;
        word[0] = quad.x, word[1] = quad.y, word[2] = quad.z, word[3] = quad.w;
    } else if (count == 2) {
        uint2 pair = *(const uint2 *)source;
        word[0] = pair.x, word[1] = pair.y;
    } else {
        word[0] = *(const uint32_t *)source;
    }
}

O8_FN void o8_save_words(char *target, const uint32_t *word, int count) {
    if (count == 4)
        *(uint4 *)target = {word[0], word[1], word[2], word[3]};
    else if (count == 2)
        *(uint2 *)target = {word[0], word[1]};
    else
        *(uint32_t *)target = word[0];
}

template <class Element>
O8_FN void o8_load_elements(uint32_t *word, const void *array, o8_place place) {
    constexpr int width = sizeof(Element);
    const Element *source = (const Element *)array + place.at;
    o8_assume_global(source);
    if (!o8_fits_vector_access((const char *)source, width, place)) {
        O8_EACH_VECTOR (i) {
            int offset = o8_offset_of_vector(place, i);
            uint32_t element = offset < place.left ? source[offset] : 0;
            int shift = i * width % 4 * 8;
            word[i * width / 4] = shift ? word[i * width / 4] | element << shift : element;
        }
    } else if (width < 4 && place.gap == O8_HALF_CHUNK) {
        o8_load_words(word, (const char *)source, 2 * width);
    } else {
        o8_load_words(word, (const char *)source, width);
        o8_load_words(word + width, (const char *)(source + place.gap), width);
    }
}

template <class Element>
O8_FN void o8_save_elements(void *array, o8_place place, const uint32_t *word) {
    constexpr int width = sizeof(Element);
    Element *target = (Element *)array + place.at;
    o8_assume_global(target);
    if (!o8_fits_vector_access((const char *)target, width, place)) {
        O8_EACH_VECTOR (i) {
            int offset = o8_offset_of_vector(place, i);
            if (offset < place.left)
                target[offset] = (Element)(word[i * width / 4] >> (i * width % 4 * 8));
        }
    } else if (width < 4 && place.gap == O8_HALF_CHUNK) {
        o8_save_words((char *)target, word, 2 * width);
    } else {
        o8_save_words((char *)target, word, width);
        o8_save_words((char *)(target + place.gap), word + width, width);
    }
}

O8_FN void o8_fetch(o8_staging *staging, const void *array, int width, o8_place place) {
    if (width == 4)
        o8_load_elements<uint32_t>(staging->word, array, place);
    else if (width == 2)
        o8_load_elements<uint16_t>(staging->word, array, place);
    else
        o8_load_elements<uint8_t>(staging->word, array, place);
}

O8_FN const void *o8_fetched(const o8_staging *staging, const void *, int, o8_place) {
    return staging->word;
}

O8_FN void *o8_target(o8_staging *staging, void *, int, o8_place) { return staging->word; }

O8_FN void o8_commit(const o8_staging *staging, void *array, int width, o8_place place) {
    if (width == 4)
        o8_save_elements<uint32_t>(array, place, staging->word);
    else if (width == 2)
        o8_save_elements<uint16_t>(array, place, staging->word);
    else
        o8_save_elements<uint8_t>(array, place, staging->word);
}

#endif
