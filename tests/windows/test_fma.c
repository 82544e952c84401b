/* The portable kernels' fused multiply-add, which is our own where the C library's is wrong. */
#include "../support/harness.h"
#include "../support/random.h"
#include "simd/lanes.h"

__attribute__((target("fma"))) static float by_processor(float a, float b, float c) {
    return __builtin_fmaf(a, b, c);
}

static void require_same(float a, float b, float c) {
    float actual = o8_fma(a, b, c), expected = by_processor(a, b, c);
    REQUIRE(o8_bits(actual) == o8_bits(expected) || (isnan(actual) && isnan(expected)),
            "%a * %a + %a is %a, not %a", a, b, c, actual, expected);
}

START_TEST(it_rounds_once) {
    const float edges[] = {0, -0.0F, 1, -1, 0x1p-149F, FLT_MIN, FLT_MAX, -INFINITY, NAN};
    enum { EDGES = COUNT(edges) };
    for (int i = 0; i < EDGES * EDGES * EDGES; i++)
        require_same(edges[i % EDGES], edges[i / EDGES % EDGES], edges[i / EDGES / EDGES]);
    rng r = {1};
    for (int i = 0; i < 1000000; i++) {
        float a = o8_from_bits((uint32_t)random_bits(&r)), b = (float)random_signed(&r);
        require_same(a, b, o8_from_bits((uint32_t)random_bits(&r)));
        require_same(a, b, -a * b);
        /* A product just short of half of the addend's last place, which a double rounds to a tie.
         */
        float excess = 0x1p-23F * (float)random_below(&r, 64), sign = one_in(&r, 2) ? 1 : -1;
        require_same(1 + excess, sign * 0x1p-24F * (1 - excess), 1.5F + b / 2);
    }
}
END_TEST

SUITE(fma) {
    if (!testing_cuda() && __builtin_cpu_supports("fma")) add_test(suite, it_rounds_once, 1, QUICK);
}
