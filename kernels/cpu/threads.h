#ifndef O8_CPU_THREADS_H
#define O8_CPU_THREADS_H

#include <stdint.h>

typedef void (*o8_range_fn)(const void *context, int64_t first, int64_t end);

typedef struct o8_loop {
    o8_range_fn body;
    const void *context;
    int64_t count;
    int64_t grain; /* the fewest items that are worth another thread */
} o8_loop;

/* Covers [0, count) with calls of `body`, in the default floating-point mode, on at most
 * `most_threads` threads (0 follows OpenMP's setting). */
void o8_run_loop(const o8_loop *loop, int most_threads);

enum { O8_LONGEST_RANGE = 64 };

#endif
