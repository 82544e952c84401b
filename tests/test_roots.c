/* CUDA's short roots and quotients start from the hardware's estimates, whose bits only a GPU
 * knows. So a GPU tries every root and every denominator's mantissa, and the stand-in a sample. */
#include "o8_tests_fatbins.h"
#include "roots.h"
#include "support/harness.h"
#include "support/memory.h"

#include <inttypes.h>

static const tally *run_trial(const char *name, uint32_t threads, uint32_t numerators) {
    static CUlibrary library;
    if (!library)
        REQUIRE_CUDA(cu.cuLibraryLoadData(&library, o8_fatbin_roots, NULL, NULL, 0, NULL, NULL, 0));
    CUkernel kernel = NULL;
    CUfunction function = NULL;
    REQUIRE_CUDA(cu.cuLibraryGetKernel(&kernel, library, name));
    REQUIRE_CUDA(cu.cuKernelGetFunction(&function, kernel));
    const size_t bytes = CLAIM_COUNT * sizeof(tally);
    trial given = {device_alloc(test_device, bytes, 0), numerators};
    REQUIRE_CUDA(cu.cuLaunchKernel(function, threads / ROOTS_THREADS, 1, 1, ROOTS_THREADS, 1, 1, 0,
                                   NULL, (void *[]){&given}, NULL));
    return device_fetch(test_device, given.tallies, bytes);
}

static void require_claim(const tally *tallies, claim which, double fewest_tried) {
    static const char *const names[] = {"exact", "flagged if wrong", "passed if ordinary"};
    const tally *t = &tallies[which];
    describe_case("%s", names[which]);
    report("%" PRIu64 " tried", t->tried);
    REQUIRE(t->failed == 0, "%" PRIu64 " of %" PRIu64 " fail, such as %08" PRIx64 " and %08" PRIx64,
            t->failed, t->tried, t->operands >> 32, t->operands & UINT32_MAX);
    REQUIRE_AT_MOST(fewest_tried, (double)t->tried);
}

static uint32_t mantissa_threads(void) { return END_MANTISSAS + (standin ? 1 << 14 : MANTISSAS); }

START_TEST(short_roots_are_exact_or_flagged) {
    const double threads = mantissa_threads();
    const tally *tallies = run_trial("check_roots", mantissa_threads(), 0);
    require_claim(tallies, EXACT, 228 * threads); /* the binades from 2^-100 on */
    require_claim(tallies, FLAGGED, threads);
    require_claim(tallies, PASSED, 142 * threads);
}
END_TEST

START_TEST(moderate_quotients_are_exact_or_flagged) {
    const uint32_t numerators = standin ? 256 : 1024;
    const double pairs = (double)mantissa_threads() * numerators;
    const tally *tallies = run_trial("check_quotients", mantissa_threads(), numerators);
    require_claim(tallies, EXACT, pairs / 4);
    require_claim(tallies, FLAGGED, pairs / 16);
    require_claim(tallies, PASSED, pairs / 4);
}
END_TEST

START_TEST(the_scales_quotients_are_exact) {
    const uint32_t numerators = standin ? 12 : 1 << 16;
    require_claim(run_trial("check_scales", SHORT_SCALES, numerators), EXACT,
                  (double)SHORT_SCALES * (numerators + 2));
}
END_TEST

SUITE(roots) {
    if (!testing_cuda()) return;
    add_test(suite, short_roots_are_exact_or_flagged, 1, QUICK);
    add_test(suite, moderate_quotients_are_exact_or_flagged, 1, QUICK);
    add_test(suite, the_scales_quotients_are_exact, 1, QUICK);
}
