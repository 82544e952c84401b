#ifndef O8_CPU_THREADS_H
#define O8_CPU_THREADS_H

#include "kernels/backend.h"

/* Covers [0, count) with calls of `body`, in the default floating-point mode, on at most
 * `most_threads` threads (0 follows OpenMP's setting). */
void o8_run_loop(const o8_loop *loop, int most_threads);

enum { O8_LONGEST_RANGE = 64 };

#endif
