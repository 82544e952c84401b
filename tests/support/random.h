/* Seeded numbers. All but random_normal() are the same on every machine. */
#ifndef O8_TESTS_RANDOM_H
#define O8_TESTS_RANDOM_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct rng {
    uint64_t state;
} rng;

/* SplitMix64 */
static inline uint64_t random_bits(rng *r) {
    uint64_t z = r->state += 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return z ^ z >> 31;
}

static inline int random_below(rng *r, int limit) {
    return (int)(random_bits(r) % (uint64_t)limit);
}

static inline bool one_in(rng *r, int odds) { return random_below(r, odds) == 0; }

/* In [-1, 1). */
static inline double random_signed(rng *r) { return (double)(random_bits(r) >> 11) * 0x1p-52 - 1; }

/* Marsaglia's polar method */
static inline double random_normal(rng *r) {
    for (;;) {
        double x = random_signed(r), y = random_signed(r), radius = x * x + y * y;
        if (radius > 0 && radius < 1) return x * sqrt(-2 * log(radius) / radius);
    }
}

#endif
