/* Refuses a step in which memory that is written has a second use. */
#ifndef O8_SRC_OVERLAP_H
#define O8_SRC_OVERLAP_H

#include <optim8/optim8.h>

/* The arguments of o8_step(), once they have passed their own checks. */
typedef struct o8_step_memory {
    const o8_param *params;
    size_t count;
    bool writes_grads;
    o8_buffer step_state, totals;
    o8_workspace workspace;
} o8_step_memory;

size_t o8_overlap_scratch_bytes(size_t count);
o8_status o8_check_overlap(const o8_step_memory *memory, void *scratch);

#endif
