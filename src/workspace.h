/* What lies where in a workspace. */
#ifndef O8_SRC_WORKSPACE_H
#define O8_SRC_WORKSPACE_H

#include "kernels/plan.h"

enum { O8_MOST_TENSORS = 1 << 24 };

/* The part of the plan that the host writes. It is one piece, which ends with the options. */
typedef struct o8_table {
    o8_job *jobs;
    o8_tile_range *ranges;
    o8_options *options;
} o8_table;

o8_status o8_check_param_list(const o8_param *params, size_t count);

/* Sets the two sizes, for `count` tensors with `tiles` tiles in all. */
void o8_size_workspace(o8_workspace *workspace, size_t count, int64_t tiles);

/* Either buffer starts with room for a table. */
o8_table o8_table_in(void *buffer, size_t count);
void *o8_overlap_scratch_in(const o8_workspace *workspace, size_t count);
void *o8_completion_room_in(const o8_workspace *workspace, size_t count);
void o8_point_at_scratch(o8_plan *plan, const o8_workspace *workspace);

#endif
