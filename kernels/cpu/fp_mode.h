/* Kernels run in IEEE's default mode, whatever the thread had: flush-to-zero on some threads would
 * make the bits depend on the thread count, and enabled traps would fire on a NaN gradient. The
 * thread gets its mode and flags back. */
#ifndef O8_CPU_FP_MODE_H
#define O8_CPU_FP_MODE_H

#ifdef __x86_64__
/* <fenv.h> would also save the x87 state, which takes as long as stepping a small tensor. */
#include <xmmintrin.h>

typedef unsigned o8_fp_mode;

static inline o8_fp_mode o8_enter_default_fp_mode(void) {
    o8_fp_mode mode = _mm_getcsr();
    if ((mode & ~(unsigned)_MM_EXCEPT_MASK) != _MM_MASK_MASK) _mm_setcsr(_MM_MASK_MASK);
    return mode;
}

static inline void o8_restore_fp_mode(o8_fp_mode mode) {
    if (_mm_getcsr() != mode) _mm_setcsr(mode);
}
#else
#include <fenv.h>

typedef fenv_t o8_fp_mode;

static inline o8_fp_mode o8_enter_default_fp_mode(void) {
    o8_fp_mode mode;
    (void)fegetenv(&mode);
    (void)fesetenv(FE_DFL_ENV);
    return mode;
}

static inline void o8_restore_fp_mode(o8_fp_mode mode) { (void)fesetenv(&mode); }
#endif

#endif
