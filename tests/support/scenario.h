/* A short run with random tensors, options and gradients. One seed gives the same input bits on
 * every machine: nothing here calls an inexact function of libm. */
#ifndef O8_TESTS_SCENARIO_H
#define O8_TESTS_SCENARIO_H

#include "rig.h"

enum { SCENARIO_STEPS = 4, SCENARIO_TENSORS = 4 };

typedef struct scenario {
    rig *rig;
    rng random;
    double grad_scales[SCENARIO_TENSORS];
} scenario;

/* A large scenario has a tensor with work for several threads. */
scenario scenario_new(o8_device device, api_level level, int seed, bool large);

/* Writes the next step's gradients. */
void scenario_draw(scenario *s);

/* Takes all steps, and returns the rig. */
rig *scenario_run(scenario s);

/* Of all results of a fixed set of scenarios. */
uint64_t digest_of_fixed_runs(o8_device device);

#endif
