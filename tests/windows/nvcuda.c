/* An nvcuda.dll for Wine, which passes each call on to the stand-in driver. Every argument is an
 * integer or a pointer, so only the calling convention changes. test.sh builds it, with one FORWARD
 * in FUNCTIONS for each of the stand-in's. */
#include <stdint.h>

typedef uintptr_t word;

/* cuLaunchKernel has the most arguments. Reading more than a caller has passed does no harm. */
#define FORWARD(name)                                                                              \
    int name(word, word, word, word, word, word, word, word, word, word, word);                    \
    __attribute__((ms_abi)) int forward_##name(word a, word b, word c, word d, word e, word f,     \
                                               word g, word h, word i, word j, word k) {           \
        return name(a, b, c, d, e, f, g, h, i, j, k);                                              \
    }

FUNCTIONS
