/* Loss scaling, skipped steps, values read from device memory, and zero_grad. */
#include "support/snapshot.h"

START_TEST(an_overflowed_step_leaves_no_trace) {
    rig *r = rig_new(_i);
    r->config.loss_scale = 65536;
    const slot *s = rig_add_flat(r, plain_adamw(), O8_F32);
    rig_run(r, 65536, 1);
    rig_run(r, INFINITY, 1);
    rig_run(r, 65536, 1);
    REQUIRE_EQUAL(slot_header(s).step, 2);
    REQUIRE_ALL_NEAR(s->weight, -2e-3, 0.01);
    REQUIRE_ALL_NEAR(slot_state(s, "exp_avg"), 0.19, 0.015);
    REQUIRE_NEAR(rig_step_state(r).grad_norm, sqrt(FLAT_SIZE), 1e-6);
    REQUIRE_EQUAL(rig_step_state(r).skipped_steps, 1);
}
END_TEST

/* One tensor for each rule, with all kinds of state between them. */
static rig *every_rule(api_level level, const settings config) {
    rig *r = rig_new(level);
    apply_settings(&r->config, config);
    rng noise = {19};
    for (int k = 0; k < path_count(); k++) {
        o8_options options = variant_options(k);
        o8_dtype dtype = k % (O8_F64 + 1);
        options.lr = (float)options.lr;
        options.min_8bit_size = k % 3 ? 0 : FLAT_SIZE;
        if (k % 5 == 0) options.percentile_clipping = 20;
        if (dtype_bytes(dtype) == 2) options.rounding = k % (O8_ROUND_MASTER + 1);
        r->grad_offset = k % 3;
        slot_randomize(rig_add(r, options, shaped(dtype, 2, 260)), &noise, 1);
    }
    return r;
}

/* Gradients that each type holds exactly, also when scaled by a power of two. */
static void run_scaled(rig *r, double scale, int steps) {
    for (int step = 1; step <= steps; step++) rig_run(r, scale * step / 8, 1);
}

static const snapshot *usual_result(void) {
    rig *r = every_rule(CORE, (settings){{0}});
    run_scaled(r, 1, 3);
    return take_snapshot(r, WEIGHTS | STATE);
}

START_TEST(a_power_of_two_scale_changes_no_bit) {
    static const double scales[][2] = {{1024, 0}, {0, 1024}, {64, 16}, {0.25, 0}};
    const snapshot *expected = usual_result();
    for (int k = 0; k < COUNT(scales); k++) {
        double loss_scale = scales[k][0], grad_scale = scales[k][1];
        rig *r = every_rule(_i, (settings){CONFIG(loss_scale, loss_scale)});
        if (grad_scale != 0) r->config.grad_scale_pointer = scalar_new(grad_scale).data;
        run_scaled(r, (loss_scale != 0 ? loss_scale : 1) * (grad_scale != 0 ? grad_scale : 1), 3);
        REQUIRE_MATCHES(r, expected);
    }
}
END_TEST

START_TEST(lr_may_come_from_device_memory) {
    rig *r = every_rule(_i, (settings){{0}});
    for (size_t k = 0; k < r->count; k++) {
        o8_options *options = &r->slots[k]->options;
        options->lr_pointer = scalar_new(options->lr).data;
        options->lr = 7;
    }
    run_scaled(r, 1, 3);
    REQUIRE_MATCHES(r, usual_result());
}
END_TEST

typedef enum skip_cause { GRADIENT, SKIP_FLAG, GRAD_SCALE, LR, CAUSE_COUNT } skip_cause;

static const struct {
    skip_cause cause;
    double value;
    settings config;
} skips[] = {
    {GRADIENT, NAN, {CONFIG(skip_nonfinite, true)}},
    {GRADIENT, INFINITY, {CONFIG(loss_scale, 8)}},
    {GRADIENT, -INFINITY, {CONFIG(dynamic_loss_scale, true), CONFIG(max_grad_norm, 1)}},
    {GRADIENT, NAN, {CONFIG(skip_nonfinite, true), CONFIG(zero_grad, true)}},
    {SKIP_FLAG, 1, {{0}}},
    {SKIP_FLAG, NAN, {CONFIG(zero_grad, true)}},
    {GRAD_SCALE, 0, {{0}}},
    {GRAD_SCALE, -1, {{0}}},
    {GRAD_SCALE, INFINITY, {{0}}},
    {LR, -1, {{0}}},
    {LR, NAN, {{0}}},
};

START_TEST(a_skipped_step_changes_only_the_count) {
    rig *r = every_rule(_i % LEVEL_COUNT, skips[_i / LEVEL_COUNT].config);
    skip_cause cause = skips[_i / LEVEL_COUNT].cause;
    slot *last = r->slots[r->count - 1 - (size_t)_i % 4];
    const array triggers[CAUSE_COUNT] = {array_slice(last->grad, last->grad.size - 1, 1),
                                         scalar_new(0), scalar_new(1), scalar_new(1e-3)};
    if (cause == SKIP_FLAG) r->config.skip_pointer = triggers[cause].data;
    if (cause == GRAD_SCALE) r->config.grad_scale_pointer = triggers[cause].data;
    if (cause == LR) last->options.lr_pointer = triggers[cause].data;
    rig_run(r, 1, 1);

    double harmless = array_at(triggers[cause], 0);
    for (size_t k = 0; k < r->count; k++) array_fill(r->slots[k]->grad, 2);
    array_fill(triggers[cause], skips[_i / LEVEL_COUNT].value);
    const snapshot *before = take_snapshot(r, WEIGHTS | STATE | (r->config.zero_grad ? 0 : GRADS));
    rig_step(r);
    REQUIRE_MATCHES(r, before);
    REQUIRE_TRUE(rig_step_state(r).last_skipped == 1 && rig_step_state(r).skipped_steps == 1);
    for (size_t k = 0; k < r->count && r->config.zero_grad; k++)
        REQUIRE_ALL_NEAR(r->slots[k]->grad, 0, 0);

    array_fill(triggers[cause], harmless);
    rig_run(r, 1, 1);
    REQUIRE_TRUE(rig_step_state(r).last_skipped == 0 && rig_step_state(r).skipped_steps == 1);
    for (size_t k = 0; k < r->count; k++) REQUIRE_EQUAL(slot_header(r->slots[k]).step, 2);
}
END_TEST

static const struct {
    settings config;
    double first, growth, backoff;
} dynamics[] = {
    {{CONFIG(growth_interval, 3)}, 65536, 2, 0.5},
    {{CONFIG(growth_interval, 3), CONFIG(loss_scale, 48), CONFIG(growth_factor, 1.5),
      CONFIG(backoff_factor, 0.25)},
     48,
     1.5,
     0.25},
};

START_TEST(the_dynamic_scale_grows_and_backs_off) {
    rig *r = rig_new(_i % LEVEL_COUNT);
    r->config.dynamic_loss_scale = true;
    apply_settings(&r->config, dynamics[_i / LEVEL_COUNT].config);
    const slot *s = rig_add(r, o8_default_options(O8_SGD), shaped(O8_F32, 1, 10));
    double scale = dynamics[_i / LEVEL_COUNT].first;
    int streak = 0, taken = 0;
    for (const char *event = "x.......x..xx...."; *event; event++) {
        rig_run(r, *event == 'x' ? INFINITY : scale, 1);
        taken += *event != 'x';
        streak = *event == 'x' ? 0 : (streak + 1) % 3;
        if (*event == 'x') scale *= dynamics[_i / LEVEL_COUNT].backoff;
        if (*event != 'x' && streak == 0) scale *= dynamics[_i / LEVEL_COUNT].growth;
        REQUIRE_EQUAL(rig_step_state(r).loss_scale, scale);
        REQUIRE_EQUAL(rig_step_state(r).finite_streak, streak);
        REQUIRE_ALL_NEAR(s->weight, -1e-3 * taken, 1e-6);
    }
    REQUIRE_EQUAL(rig_step_state(r).skipped_steps, 4);
}
END_TEST

START_TEST(the_dynamic_scale_stays_finite_and_positive) {
    rig *r = rig_new(CORE);
    apply_settings(&r->config,
                   (settings){CONFIG(dynamic_loss_scale, true), CONFIG(growth_interval, 1),
                              CONFIG(growth_factor, 1e10), CONFIG(backoff_factor, 1e-10)});
    const slot *s = rig_add(r, plain_adamw(), shaped(O8_F32, 1, 10));
    for (int step = 0; step < 10; step++) {
        rig_run(r, _i ? NAN : 0, 1);
        REQUIRE_TRUE(isfinite(rig_step_state(r).loss_scale) && rig_step_state(r).loss_scale > 0);
    }
    rig_run(r, 0, 1);
    REQUIRE_TRUE(rig_step_state(r).last_skipped == 0 && slot_header(s).nonfinite == 0);
}
END_TEST

START_TEST(zero_grad_clears_after_use) {
    rig *r = every_rule(_i, (settings){CONFIG(zero_grad, true)});
    run_scaled(r, 1, 3);
    REQUIRE_MATCHES(r, usual_result());
    for (size_t k = 0; k < r->count; k++) {
        array grad = r->slots[k]->grad;
        REQUIRE_TRUE(same_bits(grad, array_new(cpu_device, grad.dtype, grad.size, 0)));
    }
}
END_TEST

SUITE(scaling) {
    add_test(suite, an_overflowed_step_leaves_no_trace, LEVEL_COUNT, QUICK);
    add_test(suite, a_power_of_two_scale_changes_no_bit, LEVEL_COUNT, QUICK);
    add_test(suite, lr_may_come_from_device_memory, LEVEL_COUNT, QUICK);
    add_test(suite, a_skipped_step_changes_only_the_count, COUNT(skips) * LEVEL_COUNT, QUICK);
    add_test(suite, the_dynamic_scale_grows_and_backs_off, COUNT(dynamics) * LEVEL_COUNT, QUICK);
    add_test(suite, the_dynamic_scale_stays_finite_and_positive, 2, QUICK);
    add_test(suite, zero_grad_clears_after_use, LEVEL_COUNT, QUICK);
}
