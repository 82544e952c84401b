/* The stateless step: check everything, hand the table over, run the phases. */
#include "src/step.h"
#include "src/config.h"
#include "src/error.h"
#include "src/master.h"
#include "src/overlap.h"
#include "src/param.h"
#include "src/planner.h"
#include "src/tensor.h"

#include <stdlib.h>

typedef struct step {
    o8_session session;
    o8_plan plan;
    o8_rounds rounds;
    o8_table table; /* in host memory */
    const o8_param *params;
    bool params_are_complete;
    o8_workspace workspace;
} step;

static o8_status run(step *self, o8_phase phase) {
    return self->session.backend->run(&self->session, phase, &self->plan, self->table.ranges);
}

static o8_status measure(step *self, o8_phase tiles, o8_phase jobs, double *sums) {
    const o8_config *config = &self->plan.config;
    O8_TRY(run(self, tiles));
    O8_TRY(run(self, jobs));
    if (!config->all_reduce || self->plan.job_count == 0) return O8_OK;
    int result = config->all_reduce(config->all_reduce_context, sums,
                                    (size_t)self->plan.job_count * O8_SUMS, self->session.stream);
    return result ? O8_FAIL(O8_CALLBACK_FAILED, "config.all_reduce returned %d", result) : O8_OK;
}

/* Nothing but scratch is written before O8_DECIDE, so a failed all_reduce changes nothing. */
static o8_status run_phases(step *self) {
    if (self->rounds.grads)
        O8_TRY(measure(self, O8_MEASURE_GRADS, O8_SUM_GRADS, self->plan.grad_sums));
    if (self->plan.has_verdict) O8_TRY(run(self, O8_JUDGE));
    if (self->plan.totals) return O8_OK;
    if (self->rounds.rules) {
        O8_TRY(run(self, O8_PROPOSE));
        O8_TRY(measure(self, O8_MEASURE_RULES, O8_SUM_RULES, self->plan.rule_sums));
    }
    O8_TRY(run(self, O8_DECIDE));
    return run(self, O8_APPLY);
}

static o8_status upload_table(step *self) {
    o8_table table = self->table;
    if (self->session.backend->upload) {
        size_t bytes =
            (size_t)((char *)(table.options + self->plan.options_count) - (char *)table.jobs);
        O8_TRY(self->session.backend->upload(&self->session, self->workspace.device.data,
                                             table.jobs, bytes));
        table = o8_table_in(self->workspace.device.data, self->plan.job_count);
    }
    self->plan.jobs = table.jobs;
    self->plan.ranges = table.ranges;
    self->plan.options = table.options;
    o8_point_at_scratch(&self->plan, &self->workspace);
    return O8_OK;
}

/* Without the other ranks' sums, a shard would quietly be clipped or scaled by its own alone. */
static o8_status check_shards(const step *self) {
    if (self->plan.config.all_reduce || !(self->rounds.grads || self->rounds.rules)) return O8_OK;
    for (size_t i = 0; i < self->plan.job_count; i++) {
        const o8_tensor *tensor = self->params[i].tensor;
        if (tensor->global_rows > tensor->rows)
            return o8_blame(O8_REFUSE("global_rows makes it a shard, and this step takes sums over "
                                      "whole tensors, which needs config.all_reduce"),
                            tensor, i);
    }
    return O8_OK;
}

/* A host pointer would fault the kernel and end the CUDA context. Asking about every tensor would
 * cost more than the step, so only the first is taken as a sample. */
static o8_status check_reach(step *self) {
    const o8_config *config = &self->plan.config;
    o8_session *session = &self->session;
    O8_TRY(o8_check_reach(session, "workspace.device", self->workspace.device.data));
    O8_TRY(o8_check_reach(session, "step_state", self->plan.step_state));
    O8_TRY(o8_check_reach(session, "config.grad_scale_pointer", config->grad_scale_pointer));
    O8_TRY(o8_check_reach(session, "config.skip_pointer", config->skip_pointer));
    O8_TRY(o8_check_reach(session, "config.grad_totals_pointer", config->grad_totals_pointer));
    O8_TRY(o8_check_reach(session, "totals", self->plan.totals));
    if (self->plan.job_count == 0) return O8_OK;
    const o8_param *first = self->params;
    o8_status status = o8_check_tensor_reach(session, first->tensor);
    if (!status) status = o8_check_reach(session, "state.header", first->state->header.data);
    return o8_blame(status, first->tensor, 0);
}

/* Catches weights or a master that were loaded without the other. On CUDA it would take a wait. */
static o8_status sample_masters(step *self) {
    for (size_t i = 0; i < self->plan.job_count && self->session.device.kind == O8_CPU; i++) {
        const o8_tensor *tensor = self->params[i].tensor;
        if (!tensor->master || !tensor->grad) continue;
        o8_status status = o8_check_tensor_reach(&self->session, tensor);
        O8_TRY(o8_blame(status ? status : o8_sample_master(tensor), tensor, i));
    }
    return O8_OK;
}

static o8_status plan_and_run(step *self) {
    size_t count = self->plan.job_count;
    if (!self->params_are_complete)
        O8_TRY(o8_complete_params(&self->params, count,
                                  o8_completion_room_in(&self->workspace, count)));
    self->table = o8_table_in(self->workspace.host.data, count);
    O8_TRY(o8_fill_table(&self->plan, &self->rounds, &self->table, self->params, &self->session));
    o8_step_memory memory = {self->params,
                             count,
                             self->plan.config.zero_grad,
                             {self->plan.step_state, sizeof(o8_step_state)},
                             {self->plan.totals, sizeof(o8_grad_totals)},
                             self->workspace};
    O8_TRY(o8_check_overlap(&memory, o8_overlap_scratch_in(&self->workspace, count)));
    O8_TRY(check_shards(self));
    O8_TRY(check_reach(self));
    O8_TRY(sample_masters(self));
    O8_TRY(upload_table(self));
    return run_phases(self);
}

static o8_status borrow_buffer(o8_buffer *needed, o8_buffer given, const char *name) {
    if (given.bytes < needed->bytes)
        return O8_REFUSE("%s has %zu bytes, and the step needs %zu", name, given.bytes,
                         needed->bytes);
    needed->data = given.data;
    return o8_check_array(name, given.data, true, 8);
}

static o8_status run_in_workspace(step *self, const o8_workspace *given) {
    o8_workspace *workspace = &self->workspace;
    O8_TRY(o8_workspace_describe(workspace, self->params, self->plan.job_count));
    if (given) {
        O8_TRY(borrow_buffer(&workspace->host, given->host, "workspace.host"));
        O8_TRY(borrow_buffer(&workspace->device, given->device, "workspace.device"));
        return plan_and_run(self);
    }
    if (self->session.device.kind != O8_CPU)
        return O8_REFUSE("workspace is NULL, and CUDA needs one");
    char *memory = malloc(workspace->host.bytes + workspace->device.bytes);
    if (!memory) return O8_FAIL(O8_OUT_OF_MEMORY, "out of memory for the workspace");
    workspace->host.data = memory;
    workspace->device.data = memory + workspace->host.bytes;
    o8_status status = plan_and_run(self);
    free(memory);
    return status;
}

static o8_status take_step(step *self, const o8_config *config, const o8_workspace *workspace,
                           void *stream) {
    O8_TRY(o8_resolve_config(config, &self->plan.config));
    if (config->dynamic_loss_scale && !self->plan.step_state && !self->plan.totals)
        return O8_REFUSE("step_state is NULL, and config.dynamic_loss_scale needs one");
    O8_TRY(o8_check_array("step_state", self->plan.step_state, false, 8));
    O8_TRY(o8_open(&self->session, config->device, stream));
    return o8_close(&self->session, run_in_workspace(self, workspace));
}

o8_status o8_step_complete(const o8_config *config, const o8_param *params, size_t count,
                           o8_step_state *step_state, const o8_workspace *workspace, void *stream) {
    step self = {.plan = {.job_count = (uint32_t)count, .step_state = step_state},
                 .params = params,
                 .params_are_complete = true};
    return take_step(&self, config, workspace, stream);
}

o8_status o8_step(const o8_config *config, const o8_param *params, size_t count,
                  o8_step_state *step_state, const o8_workspace *workspace, void *stream) {
    o8_config whole;
    O8_TRY(o8_check_param_list(params, count));
    O8_TRY(o8_complete_config(config, &whole));
    step self = {.plan = {.job_count = (uint32_t)count, .step_state = step_state},
                 .params = params};
    return take_step(&self, &whole, workspace, stream);
}

o8_status o8_total_grads(const o8_config *config, const o8_param *params, size_t count,
                         o8_grad_totals *totals, const o8_workspace *workspace, void *stream) {
    o8_config whole;
    O8_TRY(o8_check_param_list(params, count));
    O8_TRY(o8_complete_config(config, &whole));
    O8_TRY(o8_check_array("totals", totals, true, sizeof(double)));
    step self = {.plan = {.job_count = (uint32_t)count, .totals = totals}, .params = params};
    return take_step(&self, &whole, workspace, stream);
}
