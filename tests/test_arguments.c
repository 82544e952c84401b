/* Bad arguments get a status and a message that names them, and nothing is written. */
#include "support/snapshot.h"

/* The second tensor is the one to spoil: a check made too late would let the first one step. */
static rig *two_tensors(api_level level, o8_options options, o8_dtype dtype) {
    rig *r = rig_new(level);
    r->config.zero_grad = true;
    o8_tensor first = shaped(O8_F32, 16, 256);
    first.name = "embedding";
    rig_add(r, plain_adamw(), first);
    rig_add(r, options, shaped(dtype, 16, 256));
    rig_run(r, 1, 1);
    for (int k = 0; k < 2; k++) array_fill(r->slots[k]->grad, 1);
    return r;
}

/* In each table, the message must name the field of the first setting. */
static const struct {
    o8_rule rule;
    settings changes;
} bad_options[] = {
    {O8_ADAMW, {OPTION(struct_size, 0)}},
    {O8_ADAMW, {OPTION(struct_size, sizeof(o8_options) + 8)}},
    {O8_ADAMW, {OPTION(rule, O8_RULE_COUNT)}},
    {O8_ADAMW, {OPTION(rule, -1)}},
    {O8_ADAMW, {OPTION(lr, -1e-3)}},
    {O8_ADAMW, {OPTION(lr, NAN)}},
    {O8_ADAMW, {OPTION(lr, INFINITY)}},
    {O8_ADAMW, {OPTION(lr_pointer, 2)}},
    {O8_ADAMW, {OPTION(weight_decay, -0.1)}},
    {O8_ADAMW, {OPTION(weight_decay, NAN)}},
    {O8_ADAMW, {OPTION(beta1, 1)}},
    {O8_ADAMW, {OPTION(beta1, -0.1)}},
    {O8_ADAMW, {OPTION(beta2, 1)}},
    {O8_LION, {OPTION(beta2, NAN)}},
    {O8_ADAMW, {OPTION(eps, -1e-8)}},
    {O8_ADAMW, {OPTION(eps, INFINITY)}},
    {O8_RMSPROP, {OPTION(alpha, -0.1)}},
    {O8_RMSPROP, {OPTION(alpha, 1.5)}},
    {O8_RMSPROP, {OPTION(momentum, -0.1)}},
    {O8_SGD, {OPTION(momentum, NAN)}},
    {O8_SGD, {OPTION(dampening, 0.1)}},
    {O8_SGD, {OPTION(nesterov, true)}},
    {O8_LARS, {OPTION(dampening, NAN)}},
    {O8_LARS, {OPTION(nesterov, true), OPTION(dampening, 0.1)}},
    {O8_LARS, {OPTION(trust_coefficient, -1)}},
    {O8_STABLE_ADAMW, {OPTION(clip_thresh, 0)}},
    {O8_ADAGRAD, {OPTION(lr_decay, -1)}},
    {O8_ADAGRAD, {OPTION(initial_accumulator, -1)}},
    {O8_ADEMAMIX, {OPTION(alpha, -1)}},
    {O8_ADEMAMIX, {OPTION(beta3, 1)}},
    {O8_ADEMAMIX, {OPTION(alpha_warmup, -1)}},
    {O8_ADEMAMIX, {OPTION(beta3_warmup, -1)}},
    {O8_ADEMAMIX, {OPTION(alpha_warmup, 10), OPTION(alpha, 0)}},
    {O8_ADEMAMIX, {OPTION(beta3_warmup, 10), OPTION(beta3, 0.5)}},
    {O8_ADAMW, {OPTION(percentile_clipping, -1)}},
    {O8_ADAMW, {OPTION(percentile_clipping, 101)}},
    {O8_ADAMW, {OPTION(state_bits, 16)}},
    {O8_ADAMW, {OPTION(min_8bit_size, -1)}},
    {O8_ADAMW, {OPTION(codec, 2)}},
    {O8_ADAMW, {OPTION(rounding, 5)}},
};

START_TEST(options_are_checked) {
    const char *field = bad_options[_i].changes[0].field;
    describe_case("%s", field);
    o8_options good = o8_default_options(bad_options[_i].rule), bad = good;
    apply_settings(&bad, bad_options[_i].changes);
    rig *core = two_tensors(CORE, good, O8_F32), *handle = two_tensors(HANDLE, good, O8_F32);
    const snapshot *before = take_snapshot(core, EVERYTHING);
    core->slots[1]->options = bad;
    REQUIRE_REFUSED(rig_launch(core), field, TENSOR_NAME);
    REQUIRE_MATCHES(core, before);

    o8_optimizer *none = NULL;
    REQUIRE_REFUSED(o8_state_describe(&(o8_state){0}, &core->slots[1]->tensor, &bad), field);
    REQUIRE_REFUSED(o8_optimizer_create(&none, &bad, &handle->config), field);
    REQUIRE_REFUSED(o8_optimizer_add_group(handle->handle, &bad, NULL), field);
    REQUIRE_REFUSED(o8_optimizer_set_options(handle->handle, 1, &bad), field);
    REQUIRE_TRUE(!none && o8_optimizer_group_count(handle->handle) == 2);
    REQUIRE_OK(rig_launch(handle));
}
END_TEST

#define DYNAMIC CONFIG(dynamic_loss_scale, true)

static const settings bad_configs[] = {
    {CONFIG(struct_size, 0)},
    {CONFIG(device.kind, 2)},
    {CONFIG(device.threads, -1), CONFIG(device.kind, O8_CPU)},
    {CONFIG(device.threads, 1 << 30), CONFIG(device.kind, O8_CPU)},
    {CONFIG(device.index, -1), CONFIG(device.kind, O8_CUDA)},
    {CONFIG(device.isa, 5), CONFIG(device.kind, O8_CPU)},
    {CONFIG(device.index, 1), CONFIG(device.kind, O8_CPU)},
    {CONFIG(device.threads, 2), CONFIG(device.kind, O8_CUDA)},
    {CONFIG(device.isa, O8_ISA_PORTABLE), CONFIG(device.kind, O8_CUDA)},
    {CONFIG(max_grad_norm, -1)},
    {CONFIG(max_grad_norm, NAN)},
    {CONFIG(loss_scale, -1)},
    {CONFIG(loss_scale, INFINITY)},
    {CONFIG(loss_scale, 1e300), DYNAMIC},
    {CONFIG(growth_factor, 4)},
    {CONFIG(backoff_factor, 0.25)},
    {CONFIG(growth_interval, 10)},
    {CONFIG(growth_factor, 0.5), DYNAMIC},
    {CONFIG(growth_factor, NAN), DYNAMIC},
    {CONFIG(backoff_factor, 0), DYNAMIC},
    {CONFIG(backoff_factor, 2), DYNAMIC},
    {CONFIG(growth_interval, 0), DYNAMIC},
    {CONFIG(grad_scale_pointer, 2)},
    {CONFIG(skip_pointer, 2)},
    {CONFIG(grad_totals_pointer, 2), CONFIG(max_grad_norm, 1)},
    {CONFIG(grad_totals_pointer, 4096)},
    {CONFIG(all_reduce_context, 4096)},
};

START_TEST(configs_are_checked) {
    const char *field = bad_configs[_i][0].field;
    if (strchr(field, '.')) field = strchr(field, '.') + 1;
    describe_case("%s", field);
    rig *core = two_tensors(CORE, plain_adamw(), O8_F32);
    const rig *handle = two_tensors(HANDLE, plain_adamw(), O8_F32);
    const snapshot *before = take_snapshot(core, EVERYTHING);
    o8_config bad = core->config;
    apply_settings(&bad, bad_configs[_i]);
    REQUIRE_REFUSED(o8_step(&bad, core->params, 2, core->step_state, &core->workspace, NULL),
                    field);
    REQUIRE_MATCHES(core, before);
    o8_optimizer *none = NULL;
    REQUIRE_REFUSED(o8_optimizer_create(&none, &core->slots[0]->options, &bad), field);
    bool same_kind = bad.device.kind == test_device.kind && bad.device.index == 0;
    REQUIRE_REFUSED(o8_optimizer_set_config(handle->handle, &bad), same_kind ? field : "device");
    REQUIRE_OK(rig_launch(handle));
}
END_TEST

#define IN_F64 TENSOR(dtype, O8_F64), TENSOR(grad_dtype, O8_F64)

static const struct {
    o8_rounding rounding;
    settings changes;
} bad_tensors[] = {
    {0, {TENSOR(struct_size, 0)}},
    {0, {TENSOR(weight, 0)}},
    {0, {TENSOR(weight, 4097)}},
    {0, {TENSOR(grad, 4097)}},
    {0, {TENSOR(master, 4096)}},
    {O8_ROUND_MASTER, {TENSOR(master, 0)}},
    {O8_ROUND_MASTER, {TENSOR(master, 4098)}},
    {0, {TENSOR(dtype, 4)}},
    {0, {TENSOR(grad_dtype, -1)}},
    {0, {TENSOR(grad_dtype, O8_F64)}},
    {0, {TENSOR(grad_dtype, O8_F32), TENSOR(dtype, O8_F64)}},
    {0, {TENSOR(state_bits, 8), IN_F64}},
    {0, {TENSOR(state_bits, 16)}},
    {0, {TENSOR(rows, -1)}},
    {0, {TENSOR(row_length, -1)}},
    {0, {TENSOR(rows, 0x1p40), TENSOR(row_length, 0x1p40)}},
    {0, {TENSOR(first_row, 1)}},
    {0, {TENSOR(first_row, -1), TENSOR(global_rows, 32)}},
    {0, {TENSOR(first_row, 17), TENSOR(global_rows, 32)}},
    {0, {TENSOR(global_rows, -1)}},
    {0, {TENSOR(global_rows, 0x1p62)}},
};

START_TEST(tensors_are_checked) {
    const char *field = bad_tensors[_i].changes[0].field;
    describe_case("%s", field);
    o8_options options = plain_adamw();
    options.rounding = bad_tensors[_i].rounding;
    rig *core = two_tensors(CORE, options, O8_BF16),
        *handle = two_tensors(HANDLE, options, O8_BF16);
    const snapshot *before = take_snapshot(core, EVERYTHING);
    o8_tensor *bad = &core->slots[1]->tensor;
    apply_settings(bad, bad_tensors[_i].changes);
    const char *name = bad->struct_size ? TENSOR_NAME : field; /* else the name cannot be read */
    REQUIRE_REFUSED(rig_launch(core), field, name);
    REQUIRE_MATCHES(core, before);
    REQUIRE_REFUSED(o8_optimizer_add_tensor(handle->handle, 1, bad, NULL), field, name);
    REQUIRE_EQUAL(o8_optimizer_tensor_count(handle->handle), 2);
}
END_TEST

START_TEST(a_group_cannot_force_8_bits_on_f64) {
    o8_options options = plain_adamw();
    options.state_bits = 8;
    o8_tensor tensor = shaped(O8_F64, 1, FLAT_SIZE);
    REQUIRE_REFUSED(o8_state_describe(&(o8_state){0}, &tensor, &options), TENSOR_NAME,
                    "state_bits");
}
END_TEST

#define STATE_FIELD(field, value) SETTING(o8_state, field, value)

static const struct {
    const char *word;
    setting change;
} bad_states[] = {
    {"struct_size", STATE_FIELD(struct_size, 0)},
    {"state", STATE_FIELD(bits, 32)},
    {"state", STATE_FIELD(codec, O8_CODEC_DYNAMIC)},
    {"rows", STATE_FIELD(rows, 1)},
    {"state", STATE_FIELD(count, 1)},
    {"residual", STATE_FIELD(residual.bytes, 0)},
    {"history", STATE_FIELD(history.bytes, 0)},
    {"header", STATE_FIELD(header.data, 0)},
    {"header", STATE_FIELD(header.data, 4100)},
    {"values", STATE_FIELD(values[1].data, 0)},
    {"values", STATE_FIELD(values[0].bytes, 4095)},
    {"scales", STATE_FIELD(scales.data, 0)},
    {"scales", STATE_FIELD(scales.data, 4097)},
    {"scales", STATE_FIELD(scales.bytes, 8)},
    {"residual", STATE_FIELD(residual.data, 0)},
    {"residual", STATE_FIELD(residual.data, 4097)},
    {"history", STATE_FIELD(history.data, 0)},
};

START_TEST(states_are_checked) {
    describe_case("%s", bad_states[_i].change.field);
    o8_options options = plain_adamw();
    options.rounding = O8_ROUND_RESIDUAL16;
    options.percentile_clipping = 5;
    rig *r = two_tensors(CORE, options, O8_BF16);
    const snapshot *before = take_snapshot(r, EVERYTHING);
    o8_state bad = r->slots[1]->state;
    apply_setting(&bad, &bad_states[_i].change);
    r->params[1].state = &bad;
    REQUIRE_REFUSED(rig_launch(r), bad_states[_i].word, TENSOR_NAME);
    REQUIRE_MATCHES(r, before);
}
END_TEST

START_TEST(overlaps_are_refused) {
    rig *r = two_tensors(CORE, plain_adamw(), O8_F32);
    const snapshot *before = take_snapshot(r, EVERYTHING);
    const slot *first = r->slots[0];
    slot *second = r->slots[1];
    void *last_weight = array_slice(first->weight, FLAT_SIZE - 1, 1).data;
    const struct {
        void **pointer, *target;
    } cases[] = {{&second->tensor.weight, first->weight.data},
                 {&second->tensor.weight, last_weight},
                 {&second->tensor.grad, last_weight},
                 {&second->tensor.grad, second->weight.data},
                 {&second->tensor.grad, first->grad.data},
                 {&second->state.values[0].data, first->state.values[1].data},
                 {&second->state.values[0].data, second->state.values[1].data},
                 {&second->state.header.data, first->state.header.data},
                 {&second->state.scales.data, second->grad.data}};
    for (int k = 0; k < COUNT(cases); k++) {
        describe_case("case %d", k);
        void *good = *cases[k].pointer;
        *cases[k].pointer = cases[k].target;
        REQUIRE_REFUSED(rig_launch(r), "overlap");
        if (k == 0) REQUIRE_REFUSED(rig_launch(r), TENSOR_NAME, "embedding", "weight");
        *cases[k].pointer = good;
    }
    r->params[1] = r->params[0];
    REQUIRE_REFUSED(rig_launch(r), "overlap", "embedding");
    REQUIRE_MATCHES(r, before);
}
END_TEST

START_TEST(neighbours_and_shared_gradients_are_no_overlap) {
    rig *r = rig_new(CORE);
    array weights = array_new(test_device, O8_F32, 600, 0);
    for (int64_t k = 0; k < 2; k++) {
        slot *s = rig_add(r, plain_adamw(), shaped(O8_F32, 1, 300));
        s->tensor.weight = array_slice(weights, 300 * k, 300).data;
        s->tensor.grad = r->slots[0]->grad.data;
    }
    rig_run(r, 1, 1);
    REQUIRE_ALL_NEAR(weights, -1e-3, 1e-6);
}
END_TEST

START_TEST(the_call_itself_is_checked) {
    rig *r = two_tensors(CORE, plain_adamw(), O8_F32);
    const snapshot *before = take_snapshot(r, EVERYTHING);
    o8_config *config = &r->config;
    config->dynamic_loss_scale = true;
    const o8_workspace *good = &r->workspace;
    REQUIRE_REFUSED(o8_step(config, NULL, 2, r->step_state, good, NULL), "params");
    REQUIRE_REFUSED(o8_step(config, r->params, 2, NULL, good, NULL), "step_state");
    REQUIRE_REFUSED(o8_step(config, r->params, 2, (void *)((char *)r->step_state + 4), good, NULL),
                    "step_state");
    if (testing_cuda())
        REQUIRE_REFUSED(o8_step(config, r->params, 2, r->step_state, NULL, NULL), "workspace");
    else
        REQUIRE_REFUSED(o8_step(config, r->params, 2, r->step_state, good, r), "stream");

    o8_workspace bad[] = {*good, *good, *good, *good, *good};
    bad[0].host.data = bad[1].device.data = NULL;
    bad[2].host.bytes = bad[3].device.bytes = 8;
    bad[4].device.data = (char *)good->device.data + 1;
    for (int k = 0; k < COUNT(bad); k++)
        REQUIRE_REFUSED(o8_step(config, r->params, 2, r->step_state, &bad[k], NULL), "workspace");

    o8_param whole = r->params[1];
    r->params[1] = (o8_param){NULL, whole.options, whole.state};
    REQUIRE_REFUSED(rig_launch(r), "tensor");
    r->params[1] = (o8_param){whole.tensor, NULL, whole.state};
    REQUIRE_REFUSED(rig_launch(r), "options");
    r->params[1] = (o8_param){whole.tensor, whole.options, NULL};
    REQUIRE_REFUSED(rig_launch(r), "state");
    REQUIRE_REFUSED(o8_workspace_describe(NULL, r->params, 1), "workspace");
    REQUIRE_REFUSED(o8_state_init(&(o8_state){0}, 8, whole.tensor, whole.options), "struct_size");
    REQUIRE_REFUSED(o8_workspace_describe(&bad[0], r->params, SIZE_MAX), "count");
    REQUIRE_REFUSED(o8_state_describe(NULL, whole.tensor, whole.options), "state");
    REQUIRE_MATCHES(r, before);
}
END_TEST

/* A kernel that touched it would end the process's CUDA context. */
START_TEST(host_memory_is_refused_on_cuda) {
    rig *core = two_tensors(CORE, plain_adamw(), O8_F32);
    const rig *handle = two_tensors(HANDLE, plain_adamw(), O8_F32);
    const snapshot *before = take_snapshot(core, EVERYTHING);
    float *host = host_alloc(FLAT_SIZE * sizeof *host);
    o8_tensor tensor = core->slots[1]->tensor;
    tensor.weight = host;
    REQUIRE_REFUSED(o8_optimizer_add_tensor(handle->handle, 0, &tensor, NULL), TENSOR_NAME,
                    "weight");
    REQUIRE_REFUSED(o8_master_get(test_device, &core->params[1], host, NULL), "master");
    core->config.skip_pointer = host;
    REQUIRE_REFUSED(rig_launch(core), "skip_pointer");
    core->config.skip_pointer = NULL;
    core->slots[0]->tensor.weight = host;
    REQUIRE_REFUSED(rig_launch(core), "embedding", "weight");
    REQUIRE_MATCHES(core, before);
}
END_TEST

START_TEST(any_name_is_only_text) {
    rig *r = two_tensors(CORE, plain_adamw(), O8_F32);
    o8_tensor *bad = &r->slots[1]->tensor;
    bad->weight = NULL;
    bad->name = "%s%n 100%";
    REQUIRE_REFUSED(rig_launch(r), bad->name, "weight");
    bad->name = memset(host_alloc(5000), 'x', 4999);
    REQUIRE_REFUSED(rig_launch(r), "xxxx", "weight");
    bad->name = NULL;
    REQUIRE_REFUSED(rig_launch(r), "1", "weight");
}
END_TEST

SUITE(arguments) {
    add_test(suite, options_are_checked, COUNT(bad_options), QUICK);
    add_test(suite, configs_are_checked, COUNT(bad_configs), QUICK);
    add_test(suite, tensors_are_checked, COUNT(bad_tensors), QUICK);
    add_test(suite, a_group_cannot_force_8_bits_on_f64, 1, QUICK);
    add_test(suite, states_are_checked, COUNT(bad_states), QUICK);
    add_test(suite, overlaps_are_refused, 1, QUICK);
    add_test(suite, neighbours_and_shared_gradients_are_no_overlap, 1, QUICK);
    add_test(suite, the_call_itself_is_checked, 1, QUICK);
    if (testing_cuda()) add_test(suite, host_memory_is_refused_on_cuda, 1, QUICK);
    add_test(suite, any_name_is_only_text, 1, QUICK);
}
