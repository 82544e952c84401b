/* Times one case beside its floor. */
#ifndef O8_BENCH_MEASURE_H
#define O8_BENCH_MEASURE_H

#include "model.h"

typedef struct measurement {
    double step_seconds, floor_seconds; /* medians */
    size_t bytes_moved, state_bytes;
    int passes;
} measurement;

measurement measure(const machine *device, model *tensors, const bench_case *timed, int repeats);

#endif
