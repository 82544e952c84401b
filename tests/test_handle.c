/* The two API levels as a program uses them, and what only the handle does. */
#include "support/snapshot.h"

START_TEST(the_shortest_program_trains) {
    float weight[] = {1, -2, 3}, grad[3];
    o8_options options = o8_default_options(O8_ADAM);
    options.lr = 0.1;
    o8_tensor tensor = o8_make_tensor(NULL, weight, grad, O8_F32, 1, 3);
    o8_optimizer *optimizer = NULL;
    REQUIRE_OK(o8_optimizer_create(&optimizer, &options, NULL));
    REQUIRE_OK(o8_optimizer_add_tensor(optimizer, 0, &tensor, NULL));
    for (int step = 0; step < 300; step++) {
        for (int i = 0; i < 3; i++) grad[i] = weight[i] - 5;
        REQUIRE_OK(o8_optimizer_step(optimizer, NULL));
    }
    o8_optimizer_destroy(optimizer);
    o8_optimizer_destroy(NULL);
    for (int i = 0; i < 3; i++) REQUIRE_NEAR(weight[i], 5, 1e-3);
}
END_TEST

START_TEST(the_core_needs_no_extras_on_the_cpu) {
    rig *r = rig_on(cpu_device, CORE);
    const slot *s = rig_add_flat(r, o8_default_options(O8_LAMB), O8_F32);
    array_fill(s->grad, 1);
    REQUIRE_OK(o8_step(NULL, r->params, 1, NULL, NULL, NULL));
    REQUIRE_ALL_NEAR(s->weight, -1e-3, 1e-5);
}
END_TEST

START_TEST(a_workspace_serves_any_subset_and_config) {
    rig *r = rig_new(CORE);
    for (int k = 0; k < 3; k++) rig_add(r, plain_adamw(), shaped(O8_F32, 1 + 50 * k, 300));
    r->slots[2]->tensor.grad = NULL;
    rig_run(r, 1, 1);
    r->slots[2]->tensor.grad = r->slots[2]->grad.data;
    r->config.max_grad_norm = 1e6;
    REQUIRE_OK(o8_step(&r->config, r->params + 1, 2, NULL, &r->workspace, NULL));
    REQUIRE_ALL_NEAR(r->slots[2]->weight, -1e-3, 1e-6);
}
END_TEST

static o8_tensor new_tensor(const char *name, array *weight) {
    *weight = array_new(test_device, O8_F32, FLAT_SIZE, 0);
    array grad = array_new(test_device, O8_F32, FLAT_SIZE, 0);
    array_fill(grad, 1);
    return o8_make_tensor(name, weight->data, grad.data, O8_F32, 1, FLAT_SIZE);
}

/* A handle with one group and one tensor, whose gradient is 1. */
static rig *started(void) {
    rig *r = rig_new(HANDLE);
    array_fill(rig_add_flat(r, plain_adamw(), O8_F32)->grad, 1);
    return r;
}

START_TEST(groups_keep_their_own_options) {
    const rig *r = started();
    o8_optimizer *optimizer = r->handle;
    o8_options sgd = o8_default_options(O8_SGD);
    size_t group = 0, index = 0;
    REQUIRE_OK(o8_optimizer_add_group(optimizer, &sgd, &group));
    array weights[2];
    for (size_t k = 0; k < 2; k++) {
        o8_tensor tensor = new_tensor("bias", &weights[k]);
        REQUIRE_OK(o8_optimizer_add_tensor(optimizer, group, &tensor, &index));
        REQUIRE_EQUAL(index, k + 1);
    }
    REQUIRE_OK(o8_optimizer_set_lr(optimizer, group, 0.5));
    REQUIRE_OK(o8_optimizer_step(optimizer, NULL));
    REQUIRE_OK(o8_optimizer_set_lr(optimizer, O8_ALL_GROUPS, 0.25));
    REQUIRE_OK(o8_optimizer_step(optimizer, NULL));
    REQUIRE_ALL_NEAR(r->slots[0]->weight, -0.251, 0.01);
    for (int k = 0; k < 2; k++) REQUIRE_ALL_NEAR(weights[k], -0.75, 0);
    REQUIRE_TRUE(group == 1 && o8_optimizer_group_count(optimizer) == 2);
    REQUIRE_TRUE(o8_optimizer_options(optimizer, 1)->rule == O8_SGD);
    REQUIRE_EQUAL(o8_optimizer_options(optimizer, 0)->lr, 0.25);
    REQUIRE_EQUAL(o8_optimizer_config(optimizer)->device.kind, test_device.kind);
}
END_TEST

START_TEST(adding_tensors_mid_run_disturbs_nothing) {
    rig *grown = started(), *alone = started();
    const o8_step_state *address = o8_optimizer_step_state(grown->handle);
    for (int step = 0; step < 40; step++) {
        rig_add(grown, plain_adamw(), shaped(O8_BF16, 1, 10));
        rig_step(grown);
        rig_step(alone);
    }
    REQUIRE_TRUE(same_bits(grown->slots[0]->weight, alone->slots[0]->weight));
    REQUIRE_TRUE(o8_optimizer_step_state(grown->handle) == address);
    REQUIRE_EQUAL(slot_header(grown->slots[40]).step, 1);
}
END_TEST

START_TEST(tensors_may_move_and_names_are_copied) {
    o8_optimizer *optimizer = started()->handle;
    char name[] = "head";
    array old, moved;
    o8_tensor tensor = new_tensor(name, &old), elsewhere = new_tensor(NULL, &moved);
    tensor.grad = NULL;
    REQUIRE_OK(o8_optimizer_add_tensor(optimizer, 0, &tensor, NULL));
    name[0] = 'd';
    REQUIRE_OK(o8_optimizer_set_weight(optimizer, 1, elsewhere.weight));
    REQUIRE_OK(o8_optimizer_set_grad(optimizer, 1, elsewhere.grad));
    REQUIRE_OK(o8_optimizer_step(optimizer, NULL));
    REQUIRE_ALL_NEAR(old, 0, 0);
    REQUIRE_ALL_NEAR(moved, -1e-3, 1e-6);
    o8_param param;
    REQUIRE_OK(o8_optimizer_param(optimizer, 1, &param));
    ck_assert_str_eq(param.tensor->name, "head");
}
END_TEST

START_TEST(stats_sum_over_all_tensors) {
    rig *r = started();
    rig_add(r, plain_adamw(), shaped(O8_BF16, 1, 10));
    REQUIRE_EQUAL(rig_step_state(r).loss_scale, 1);
    r->config.max_grad_norm = 1;
    array_put(r->slots[0]->grad, 7, NAN);
    array_fill(r->slots[1]->grad, INFINITY);
    rig_step(r);
    o8_stats stats;
    REQUIRE_OK(o8_optimizer_stats(r->handle, &stats, NULL));
    REQUIRE_EQUAL(stats.step.nonfinite, 11);
    REQUIRE_EQUAL(stats.state_bytes,
                  r->slots[0]->state.total_bytes + r->slots[1]->state.total_bytes);
    REQUIRE_NEAR(stats.step.grad_norm, sqrt(FLAT_SIZE - 1), 1e-6);
    REQUIRE_EQUAL(stats.step.loss_scale, 1);
}
END_TEST

START_TEST(the_next_loss_scale_is_always_readable) {
    rig *r = rig_new(HANDLE);
    r->config.dynamic_loss_scale = true;
    rig_add_flat(r, plain_adamw(), O8_F16);
    REQUIRE_EQUAL(rig_step_state(r).loss_scale, 65536);
    rig_run(r, INFINITY, 1);
    r->config.max_grad_norm = 1;
    rig_prepare(r);
    REQUIRE_EQUAL(rig_step_state(r).loss_scale, 32768);
    r->config.loss_scale = 128;
    rig_prepare(r);
    REQUIRE_EQUAL(rig_step_state(r).loss_scale, 128);
    r->config.dynamic_loss_scale = false;
    rig_run(r, INFINITY, 1);
    REQUIRE_EQUAL(rig_step_state(r).loss_scale, 128);
    r->config.loss_scale = 0;
    rig_prepare(r);
    REQUIRE_EQUAL(rig_step_state(r).loss_scale, 1);
}
END_TEST

static const setting reshaping[] = {
    OPTION(amsgrad, true),
    OPTION(state_bits, 32),
    OPTION(min_8bit_size, 100000),
    OPTION(codec, O8_CODEC_DYNAMIC),
    OPTION(percentile_clipping, 5),
    OPTION(rounding, O8_ROUND_RESIDUAL8),
    OPTION(rounding, O8_ROUND_MASTER),
};

START_TEST(options_that_need_other_state_are_refused) {
    describe_case("%s", reshaping[_i].field);
    rig *r = rig_new(HANDLE);
    o8_options options = rig_add_flat(r, plain_adamw(), O8_BF16)->options;
    options.lr = 1;
    apply_setting(&options, &reshaping[_i]);
    REQUIRE_REFUSED(o8_optimizer_set_options(r->handle, 0, &options), TENSOR_NAME);
    REQUIRE_EQUAL(o8_optimizer_options(r->handle, 0)->lr, 1e-3);
}
END_TEST

/* Both keep one array of the same size, but a momentum is no sum of squares. */
START_TEST(state_is_not_handed_to_another_rule) {
    rig *r = rig_new(HANDLE);
    rig_add(r, o8_default_options(O8_LION), shaped(O8_F32, 1, 10));
    o8_options options = o8_default_options(O8_ADAGRAD);
    REQUIRE_REFUSED(o8_optimizer_set_options(r->handle, 0, &options), TENSOR_NAME);
}
END_TEST

START_TEST(bad_calls_leave_the_handle_usable) {
    const rig *r = started();
    o8_optimizer *optimizer = r->handle;
    const slot *s = r->slots[0];
    array weight;
    o8_tensor tensor = new_tensor("head", &weight);
    o8_config moved = r->config;
    moved.device = (o8_device){.kind = testing_cuda() ? O8_CPU : O8_CUDA};
    REQUIRE_REFUSED(o8_optimizer_set_config(optimizer, &moved), "device");
    REQUIRE_REFUSED(o8_optimizer_create(NULL, &s->options, NULL), "optimizer");
    REQUIRE_REFUSED(o8_optimizer_step(NULL, NULL), "optimizer");
    REQUIRE_REFUSED(o8_optimizer_add_group(optimizer, NULL, NULL), "options");
    REQUIRE_REFUSED(o8_optimizer_add_tensor(optimizer, 0, NULL, NULL), "tensor");
    REQUIRE_REFUSED(o8_optimizer_add_tensor(optimizer, 1, &tensor, NULL), "group");

    REQUIRE_REFUSED(o8_optimizer_set_options(optimizer, 1, &s->options), "group");
    REQUIRE_REFUSED(o8_optimizer_set_lr(optimizer, 1, 0.1), "group");
    REQUIRE_REFUSED(o8_optimizer_set_lr(optimizer, O8_ALL_GROUPS, NAN), "lr");
    REQUIRE_REFUSED(o8_optimizer_set_weight(optimizer, 1, weight.data), "index");
    REQUIRE_REFUSED(o8_optimizer_set_weight(optimizer, 0, NULL), "weight", TENSOR_NAME);
    REQUIRE_REFUSED(o8_optimizer_set_grad(optimizer, 1, NULL), "index");
    REQUIRE_REFUSED(o8_optimizer_set_grad(optimizer, 0, (char *)tensor.grad + 1), "grad",
                    TENSOR_NAME);
    REQUIRE_REFUSED(o8_optimizer_param(optimizer, 1, &(o8_param){0}), "index");
    REQUIRE_REFUSED(o8_optimizer_stats(optimizer, NULL, NULL), "stats");
    REQUIRE_TRUE(!o8_optimizer_options(optimizer, 1) && o8_optimizer_tensor_count(optimizer) == 1);
    REQUIRE_OK(o8_optimizer_step(optimizer, NULL));
    REQUIRE_ALL_NEAR(s->weight, -1e-3, 1e-6);
}
END_TEST

/* Either the call that brings the overlap or the next step may refuse it. */
START_TEST(overlaps_are_refused_before_writing) {
    const rig *r = started();
    const snapshot *before = take_snapshot(r, EVERYTHING);
    const slot *s = r->slots[0];
    o8_status status = _i ? o8_optimizer_set_grad(r->handle, 0, s->weight.data)
                          : o8_optimizer_add_tensor(r->handle, 0, &s->tensor, NULL);
    REQUIRE_REFUSED(status == O8_OK ? rig_launch(r) : status, "overlap", TENSOR_NAME);
    REQUIRE_MATCHES(r, before);
}
END_TEST

START_TEST(set_lr_is_not_ignored_under_an_lr_pointer) {
    rig *r = started();
    r->slots[0]->options.lr_pointer = scalar_new(0.5).data;
    rig_prepare(r);
    REQUIRE_REFUSED(o8_optimizer_set_lr(r->handle, 0, 0.1), "lr_pointer");
}
END_TEST

SUITE(handle) {
    add_test(suite, the_shortest_program_trains, 1, QUICK);
    add_test(suite, the_core_needs_no_extras_on_the_cpu, 1, QUICK);
    add_test(suite, a_workspace_serves_any_subset_and_config, 1, QUICK);
    add_test(suite, groups_keep_their_own_options, 1, QUICK);
    add_test(suite, adding_tensors_mid_run_disturbs_nothing, 1, QUICK);
    add_test(suite, tensors_may_move_and_names_are_copied, 1, QUICK);
    add_test(suite, stats_sum_over_all_tensors, 1, QUICK);
    add_test(suite, the_next_loss_scale_is_always_readable, 1, QUICK);
    add_test(suite, options_that_need_other_state_are_refused, COUNT(reshaping), QUICK);
    add_test(suite, state_is_not_handed_to_another_rule, 1, QUICK);
    add_test(suite, bad_calls_leave_the_handle_usable, 1, QUICK);
    add_test(suite, overlaps_are_refused_before_writing, 2, QUICK);
    add_test(suite, set_lr_is_not_ignored_under_an_lr_pointer, 1, QUICK);
}
