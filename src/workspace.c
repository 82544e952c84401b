#include "src/workspace.h"
#include "src/error.h"
#include "src/overlap.h"
#include "src/param.h"
#include "src/tensor.h"

static size_t table_bytes(size_t count) {
    return count * (sizeof(o8_job) + sizeof(o8_options)) + (count + 1) * sizeof(o8_tile_range);
}

o8_table o8_table_in(void *buffer, size_t count) {
    o8_table table = {.jobs = buffer};
    table.ranges = (o8_tile_range *)(table.jobs + count);
    table.options = (o8_options *)(table.ranges + count + 1);
    return table;
}

void *o8_overlap_scratch_in(const o8_workspace *workspace, size_t count) {
    return (char *)workspace->host.data + table_bytes(count);
}

void *o8_completion_room_in(const o8_workspace *workspace, size_t count) {
    return (char *)o8_overlap_scratch_in(workspace, count) + o8_overlap_scratch_bytes(count);
}

void o8_point_at_scratch(o8_plan *plan, const o8_workspace *workspace) {
    size_t count = plan->job_count;
    plan->verdict = (o8_verdict *)((char *)workspace->device.data + table_bytes(count));
    plan->decisions = (o8_decision *)(plan->verdict + 1);
    plan->grad_sums = (double *)(plan->decisions + count);
    plan->rule_sums = plan->grad_sums + count * O8_SUMS;
    plan->tile_sums = plan->rule_sums + count * O8_SUMS;
}

void o8_size_workspace(o8_workspace *workspace, size_t count, int64_t tiles) {
    workspace->host.bytes =
        table_bytes(count) + o8_overlap_scratch_bytes(count) + o8_completion_bytes(count);
    workspace->device.bytes = table_bytes(count) + sizeof(o8_verdict) +
                              count * sizeof(o8_decision) +
                              (2 * count + (size_t)tiles) * O8_SUMS * sizeof(double);
}

o8_status o8_check_param_list(const o8_param *params, size_t count) {
    if (count > O8_MOST_TENSORS)
        return O8_REFUSE("count is %zu, over the limit of 2^24 tensors", count);
    if (count > 0) O8_REQUIRE(params);
    return O8_OK;
}

o8_status o8_workspace_describe(o8_workspace *workspace, const o8_param *params, size_t count) {
    O8_REQUIRE(workspace);
    O8_TRY(o8_check_param_list(params, count));
    int64_t tiles = 0;
    for (size_t i = 0; i < count; i++) {
        const o8_tensor *tensor = params[i].tensor;
        o8_tensor whole;
        if (!tensor || tensor->struct_size != sizeof whole) {
            O8_TRY(o8_blame(o8_complete_tensor(tensor, &whole), tensor, i));
            tensor = &whole;
        }
        O8_TRY(o8_blame(o8_check_tensor_shape(tensor), tensor, i));
        tiles += o8_most_tiles_of(tensor);
    }
    o8_size_workspace(workspace, count, tiles);
    return O8_OK;
}
