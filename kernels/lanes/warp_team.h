/* A team of 32 CUDA threads with 8 elements each, and how it reaches memory. solo_team.h explains
 * the vocabulary. Staging lives in registers, so it is only ever indexed by constants. */
#ifndef O8_LANES_WARP_TEAM_H
#define O8_LANES_WARP_TEAM_H

#include "kernels/lanes/place.h"

#include "kernels/cuda/warp.cuh"

enum { O8_TEAM = 32 };

O8_FN int o8_member(void) { return (int)(threadIdx.x % O8_TEAM); }
O8_FN uint32_t o8_team_max(uint32_t value) { return o8_warp_broadcast(o8_warp_max(value)); }
O8_FN uint32_t o8_team_min(uint32_t value) { return o8_warp_broadcast(o8_warp_min(value)); }

O8_FN double o8_team_shift_down(double value, int distance) {
    return o8_warp_shift_down(value, distance);
}

/* Pointers that come out of the table would otherwise be treated as generic addresses. */
O8_FN void o8_assume_global(const void *address) {
#ifdef __CUDACC__
    __builtin_assume(__isGlobal(address));
#else
    (void)address;
#endif
}

O8_FN void o8_atomic_add(uint64_t *counter, uint64_t amount) {
    o8_assume_global(counter);
    atomicAdd((unsigned long long *)counter, (unsigned long long)amount);
}

typedef struct o8_staging {
    uint32_t word[O8_CHUNK];
} o8_staging;

O8_FN bool o8_is_whole(o8_place place) { return place.regular || place.left >= O8_CHUNK; }

O8_FN bool o8_fits_vector_access(const char *address, int width, o8_place place) {
    uintptr_t misalignment = (uintptr_t)address & (width == 1 ? 7U : 15U);
    return place.regular || (o8_is_whole(place) && misalignment == 0);
}

O8_FN void o8_load_quad(uint32_t *word, const char *source) {
    uint4 quad = *(const uint4 *)source;
    word[0] = quad.x;
    word[1] = quad.y;
    word[2] = quad.z;
    word[3] = quad.w;
}

O8_FN void o8_store_quad(char *target, const uint32_t *word) {
    uint4 quad = {word[0], word[1], word[2], word[3]};
    *(uint4 *)target = quad;
}

O8_FN void o8_load_singly(uint32_t *word, const char *source, int width, int count) {
    O8_EACH_VECTOR (i) {
        if (i >= count) continue;
        if (width == 1) word[i / 4] |= (uint32_t)((const uint8_t *)source)[i] << (i % 4 * 8);
        if (width == 2) word[i / 2] |= (uint32_t)((const uint16_t *)source)[i] << (i % 2 * 16);
        if (width == 4) word[i] = ((const uint32_t *)source)[i];
    }
}

O8_FN void o8_store_singly(char *target, const uint32_t *word, int width, int count) {
    O8_EACH_VECTOR (i) {
        if (i >= count) continue;
        if (width == 1) ((uint8_t *)target)[i] = (uint8_t)(word[i / 4] >> (i % 4 * 8));
        if (width == 2) ((uint16_t *)target)[i] = (uint16_t)(word[i / 2] >> (i % 2 * 16));
        if (width == 4) ((uint32_t *)target)[i] = word[i];
    }
}

O8_FN const void *o8_fetch(o8_staging *staging, const void *array, int width, o8_place place) {
    const char *source = (const char *)array + place.at * width;
    o8_assume_global(source);
    O8_EACH_VECTOR (i) staging->word[i] = 0;
    if (!o8_fits_vector_access(source, width, place)) {
        o8_load_singly(staging->word, source, width, place.left);
    } else if (width == 1) {
        uint2 pair = *(const uint2 *)source;
        staging->word[0] = pair.x;
        staging->word[1] = pair.y;
    } else {
        o8_load_quad(staging->word, source);
        if (width == 4) o8_load_quad(staging->word + 4, source + 16);
    }
    return staging->word;
}

O8_FN const uint32_t *o8_fetch_scales(const uint32_t *scales) {
    o8_assume_global(scales);
    return scales;
}

O8_FN void *o8_target(o8_staging *staging, void *array, int width, o8_place place) {
    (void)array, (void)width, (void)place;
    return staging->word;
}

O8_FN void o8_commit(const o8_staging *staging, void *array, int width, o8_place place) {
    char *target = (char *)array + place.at * width;
    o8_assume_global(target);
    if (!o8_fits_vector_access(target, width, place)) {
        o8_store_singly(target, staging->word, width, place.left);
    } else if (width == 1) {
        uint2 pair = {staging->word[0], staging->word[1]};
        *(uint2 *)target = pair;
    } else {
        o8_store_quad(target, staging->word);
        if (width == 4) o8_store_quad(target + 16, staging->word + 4);
    }
}

#endif
