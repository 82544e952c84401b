/* The benchmark has no use for half a result, so every error ends it. */
#ifndef O8_BENCH_FAIL_H
#define O8_BENCH_FAIL_H

#include <optim8/optim8.h>

_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
void require_ok(o8_status status);
void *allocate_zeroed(size_t count, size_t size);

#endif
