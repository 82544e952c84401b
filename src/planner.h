/* Turns a step's params into the table that kernels work from, checking each on the way. */
#ifndef O8_SRC_PLANNER_H
#define O8_SRC_PLANNER_H

#include "src/device.h"
#include "src/workspace.h"

/* The rounds of measuring that the step needs. They follow from the options alone, never from which
 * tensors have gradients, so that all ranks make the same calls of all_reduce. */
typedef struct o8_rounds {
    bool grads, rules;
} o8_rounds;

/* Takes a plan with its config and job_count, and sets its other counts and flags. */
o8_status o8_fill_table(o8_plan *plan, o8_rounds *rounds, const o8_table *table,
                        const o8_param *params, o8_session *session);

#endif
