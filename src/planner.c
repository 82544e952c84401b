#include "src/planner.h"
#include "kernels/phases/catalog.h"
#include "src/error.h"
#include "src/state.h"
#include "src/tensor.h"

/* Tensors mostly share a few groups, whose options are then checked and copied once. */
enum { REMEMBERED_GROUPS = 8 };

typedef struct group {
    const o8_options *options;
    uint32_t index; /* in the table */
    o8_variant variant;
} group;

typedef struct planner {
    o8_plan *plan;
    o8_rounds *rounds;
    const o8_table *table;
    o8_session *session;
    group groups[REMEMBERED_GROUPS];
} planner;

static o8_status find_group(planner *self, const o8_options *options, const group **found) {
    o8_plan *plan = self->plan;
    for (uint32_t i = 0; i < plan->options_count && i < REMEMBERED_GROUPS; i++) {
        *found = &self->groups[i];
        if (self->groups[i].options == options) return O8_OK;
    }
    group *fresh = &self->groups[plan->options_count % REMEMBERED_GROUPS];
    O8_TRY(o8_check_options(options, &fresh->variant));
    O8_TRY(o8_check_reach(self->session, "options.lr_pointer", options->lr_pointer));
    fresh->options = options;
    fresh->index = plan->options_count++;
    self->table->options[fresh->index] = *options;
    self->rounds->grads |= options->percentile_clipping < 100;
    self->rounds->rules |= fresh->variant.spec.measure != NULL;
    plan->has_verdict |= options->lr_pointer != NULL;
    *found = fresh;
    return O8_OK;
}

/* Three bits for each but the variant. */
#define KEY(variant, storage, weight, grad, rounding)                                              \
    ((unsigned)(variant) << 12 | (storage) << 9 | (weight) << 6 | (grad) << 3 | (rounding))

static int choose_kernel(o8_job *job, const o8_rule_spec *spec, const o8_backend *backend) {
    if (job->weight.dtype == O8_F64) return O8_FIRST_F64_KERNEL + job->variant;
    int variant = job->variant < O8_KERNEL_VARIANT_COUNT ? job->variant : O8_VARIANT_adamw;
    int general = O8_FIRST_GENERAL_KERNEL + variant * O8_STORAGES + job->storage;
    if (backend->align_job) {
        o8_formats formats = o8_formats_of(spec, job->storage);
        if (!backend->align_job(job, &formats)) return general;
    }
#define CASE(name, variant, storage, weight, grad, rounding)                                       \
    case KEY(O8_VARIANT_##variant, O8_STORE_##storage, O8_##weight, O8_##grad,                     \
             O8_ROUND_##rounding):                                                                 \
        return O8_NUMBER_OF_##name;
    switch (KEY(variant, job->storage, job->weight.dtype, job->grad_dtype, job->weight.rounding)) {
        O8_SPECIALIZED_KERNELS(CASE)
    default: return general;
    }
}

static o8_status fill_job(planner *self, const o8_param *param, size_t index) {
    const group *of_param = NULL;
    O8_TRY(find_group(self, param->options, &of_param));
    O8_TRY(o8_check_param(param, &of_param->variant));
    const o8_tensor *tensor = param->tensor;
    o8_job *job = &self->table->jobs[index];
    *job = (o8_job){
        .weight = o8_weights_of(param),
        .grad = tensor->grad,
        .state = o8_state_blocks(param->state),
        .header = o8_takes_part(tensor) ? param->state->header.data : NULL,
        .history = param->options->percentile_clipping < 100 ? param->state->history.data : NULL,
        .first_index = tensor->first_row * tensor->row_length,
        .id = tensor->id,
        .options = of_param->index,
        .grad_dtype = (uint8_t)tensor->grad_dtype,
        .variant = (uint8_t)of_param->variant.index,
        .storage = param->state->count ? o8_state_storage(param->state) : O8_STORE_ADAPTIVE,
    };
    job->kernel = (uint16_t)choose_kernel(job, &of_param->variant.spec, self->session->backend);
    return O8_OK;
}

static int64_t tiles_of(const o8_job *job) {
    return job->header ? o8_tile_count(job->state.rows, job->state.row_length) : 0;
}

/* A counting sort by kernel, so that CUDA launches each kernel once. */
static uint32_t fill_ranges(const o8_table *table, uint32_t job_count) {
    uint32_t next[O8_KERNEL_COUNT + 1] = {0};
    for (uint32_t i = 0; i < job_count; i++)
        next[table->jobs[i].kernel + 1] += tiles_of(&table->jobs[i]) > 0;
    for (int kernel = 0; kernel < O8_KERNEL_COUNT; kernel++) next[kernel + 1] += next[kernel];
    uint32_t range_count = next[O8_KERNEL_COUNT];
    for (uint32_t i = 0; i < job_count; i++) {
        const o8_job *job = &table->jobs[i];
        if (tiles_of(job) > 0)
            table->ranges[next[job->kernel]++] = (o8_tile_range){0, i, job->kernel, job->variant};
    }
    int64_t tiles = 0;
    for (o8_tile_range *range = table->ranges; range < table->ranges + range_count; range++) {
        range->first_tile = table->jobs[range->job].first_tile = tiles;
        tiles += tiles_of(&table->jobs[range->job]);
    }
    table->ranges[range_count] = (o8_tile_range){.first_tile = tiles};
    return range_count;
}

o8_status o8_fill_table(o8_plan *plan, o8_rounds *rounds, const o8_table *table,
                        const o8_param *params, o8_session *session) {
    const o8_config *config = &plan->config;
    bool needs_totals = config->max_grad_norm > 0 || config->skip_nonfinite;
    plan->measures_all = plan->totals || (needs_totals && !config->grad_totals_pointer);
    plan->has_verdict =
        plan->totals || needs_totals || config->grad_scale_pointer || config->skip_pointer;
    *rounds = (o8_rounds){.grads = plan->measures_all};
    planner self = {.plan = plan, .rounds = rounds, .table = table, .session = session};
    for (size_t i = 0; i < plan->job_count; i++)
        O8_TRY(o8_blame(fill_job(&self, &params[i], i), params[i].tensor, i));
    plan->range_count = fill_ranges(table, plan->job_count);
    return O8_OK;
}
