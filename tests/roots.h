/* What test_roots.c and the kernels of roots.cu agree on. */
#ifndef O8_TESTS_ROOTS_H
#define O8_TESTS_ROOTS_H

#include <stdint.h>

enum {
    ROOTS_THREADS = 128,
    MANTISSAS = 1 << 23,
    END_MANTISSAS = 128, /* the first threads take these; then each of MANTISSAS more has its own */
    SHORT_SCALES = 1 << 16
};

typedef enum claim {
    EXACT,   /* in its stated range, a short sequence gives IEEE's bits */
    FLAGGED, /* where it does not, the watch is out of range */
    PASSED,  /* zeros and ordinary operands leave the watch in range */
    CLAIM_COUNT
} claim;

typedef struct tally {
    uint64_t tried, failed;
    uint64_t operands; /* the bits of one pair that failed */
} tally;

typedef struct trial {
    tally *tallies; /* one for each claim */
    uint32_t numerators;
} trial;

#endif
