#include "src/planner.h"
#include "kernels/rules/table.h"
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

static bool is_regular(const o8_job *job, const o8_session *session) {
    uintptr_t addresses = (uintptr_t)job->weight.data | (uintptr_t)job->grad;
    for (int s = 0; s < O8_MAX_STATES; s++) addresses |= (uintptr_t)job->state.values[s];
    bool rounds_by_default =
        job->weight.dtype == O8_F32 || job->weight.rounding == O8_ROUND_STOCHASTIC;
    return rounds_by_default && (addresses & (uintptr_t)(session->alignment - 1)) == 0 &&
           (job->state.row_length & (session->chunk - 1)) == 0;
}

static bool has_dtypes_of(const o8_job *job, o8_flavour regular) {
    return job->weight.dtype == o8_regular_weight(regular) &&
           job->grad_dtype == o8_regular_grad(regular, job->grad_dtype);
}

static o8_flavour flavour_of(const o8_job *job, const o8_state *state, const o8_session *session) {
    if (state->bits == 64) return O8_FLAVOUR_f64;
    o8_storage storage = state->count ? o8_state_storage(state) : O8_STORE_ADAPTIVE;
    if (storage == O8_STORE_PLAIN) return O8_FLAVOUR_plain;
    if (storage == O8_STORE_DYNAMIC) return O8_FLAVOUR_dynamic;
    if (!is_regular(job, session)) return O8_FLAVOUR_adaptive;
    o8_flavour flavour = 0;
    while (flavour < O8_FLAVOUR_adaptive && !has_dtypes_of(job, flavour)) flavour++;
    return flavour;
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
        .id = tensor->id ? tensor->id : index + 1,
        .options = of_param->index,
        .grad_dtype = (uint8_t)tensor->grad_dtype,
        .variant = (uint8_t)of_param->variant.index,
    };
    job->flavour = (uint8_t)flavour_of(job, param->state, self->session);
    return O8_OK;
}

static int64_t tiles_of(const o8_job *job) {
    return job->header ? o8_tile_count(job->state.rows, job->state.row_length) : 0;
}

static int kernel_of(const o8_job *job) { return job->flavour * O8_VARIANT_COUNT + job->variant; }

/* A counting sort by kernel, so that CUDA launches each kernel once. */
static uint32_t fill_slots(const o8_table *table, uint32_t job_count) {
    enum { KERNELS = O8_FLAVOUR_COUNT * O8_VARIANT_COUNT };
    uint32_t next[KERNELS + 1] = {0};
    for (uint32_t i = 0; i < job_count; i++)
        next[kernel_of(&table->jobs[i]) + 1] += tiles_of(&table->jobs[i]) > 0;
    for (int kernel = 0; kernel < KERNELS; kernel++) next[kernel + 1] += next[kernel];
    uint32_t slot_count = next[KERNELS];
    for (uint32_t i = 0; i < job_count; i++) {
        const o8_job *job = &table->jobs[i];
        if (tiles_of(job) > 0)
            table->slots[next[kernel_of(job)]++] = (o8_slot){0, i, job->variant, job->flavour};
    }
    int64_t tiles = 0;
    for (o8_slot *slot = table->slots; slot < table->slots + slot_count; slot++) {
        slot->first_tile = table->jobs[slot->job].first_tile = tiles;
        tiles += tiles_of(&table->jobs[slot->job]);
    }
    table->slots[slot_count] = (o8_slot){.first_tile = tiles};
    return slot_count;
}

o8_status o8_fill_table(o8_plan *plan, o8_rounds *rounds, const o8_table *table,
                        const o8_param *params, o8_session *session) {
    const o8_config *config = &plan->config;
    plan->measures_all = config->max_grad_norm > 0 || config->skip_nonfinite;
    plan->has_verdict = plan->measures_all || config->grad_scale_pointer || config->skip_pointer;
    *rounds = (o8_rounds){.grads = plan->measures_all};
    planner self = {.plan = plan, .rounds = rounds, .table = table, .session = session};
    for (size_t i = 0; i < plan->job_count; i++)
        O8_TRY(o8_blame(fill_job(&self, &params[i], i), params[i].tensor, i));
    plan->slot_count = fill_slots(table, plan->job_count);
    return O8_OK;
}
