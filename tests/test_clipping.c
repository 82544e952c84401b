/* Clipping by global norm and by percentile. */
#include "support/snapshot.h"

/* Each step moves the weights by exactly the clipped gradient. */
static o8_options unit_sgd(int percentile) {
    o8_options options = o8_default_options(O8_SGD);
    options.lr = 1;
    options.percentile_clipping = percentile;
    return options;
}

/* With clipping, StableAdamW, LAMB and LARS measure twice. */
START_TEST(all_stages_combine_as_in_the_reference) {
    int index = _i / 2;
    describe_case("%s, %s", variants[index].name, _i % 2 ? "f64" : "f32");
    rig *r = rig_new(index % LEVEL_COUNT);
    r->mirrored = true;
    r->config.max_grad_norm = 30;
    r->config.loss_scale = 3;
    rng noise = {16};
    const double *starts[3];
    for (int k = 0; k < COUNT(starts); k++) {
        o8_options options = brisk_options(k == 2 ? 0 : index);
        if (k == 1) options.percentile_clipping = 30;
        const slot *s = rig_add(r, options, shaped(_i % 2 ? O8_F64 : O8_F32, 1 + k, 333));
        slot_randomize(s, &noise, 0.003);
        starts[k] = array_read(s->weight);
    }
    for (int step = 0; step < 12; step++) {
        rig_run_noisy(r, &noise, 1 + step * 3 % 7, 1);
        REQUIRE_NEAR(rig_step_state(r).grad_norm, r->reference_norm, _i % 2 ? 1e-12 : 1e-6);
    }
    for (int k = 0; k < COUNT(starts); k++) {
        const slot *s = r->slots[k];
        REQUIRE_AT_MOST(relative_error(s->weight, s->reference->weight, starts[k]),
                        _i % 2 ? 1e-12 : 1e-5);
    }
}
END_TEST

/* The first tensor is stepped by one call, and the others by another. */
START_TEST(a_step_in_two_calls_clips_and_skips_as_one) {
    describe_case("%s", variants[_i].name);
    enum { TENSORS = 3, CALLS = 2 };
    rig *whole = rig_new(CORE), *parts[CALLS] = {rig_new(CORE), rig_new(CORE)};
    whole->mirrored = true;
    whole->config.max_grad_norm = 30;
    whole->config.dynamic_loss_scale = true;
    whole->config.loss_scale = 4;
    const slot *split[TENSORS];
    for (int k = 0; k < TENSORS; k++) {
        o8_options options = brisk_options(_i);
        if (k == 1) options.percentile_clipping = 30;
        slot_fill(rig_add(whole, options, shaped(O8_F32, 1 + k, 333)), 0.01);
        slot_fill(split[k] = rig_add(parts[k > 0], options, shaped(O8_F32, 1 + k, 333)), 0.01);
    }
    array totals = array_new(test_device, O8_F64, 2, 0);
    for (int step = 1; step <= 5; step++) {
        for (int k = 0; k < TENSORS; k++) {
            array_randomize(split[k]->grad, &(rng){(uint64_t)(10 * step + k)}, 4 * step);
            if (step == 3 && k == 0) array_put(split[k]->grad, 7, INFINITY);
            array_write(whole->slots[k]->grad, array_read(split[k]->grad));
        }
        rig_step(whole);
        double sum[2] = {0};
        for (int p = 0; p < CALLS; p++) {
            rig *r = parts[p];
            r->config = whole->config;
            r->config.grad_totals_pointer = totals.data;
            rig_prepare(r);
            const snapshot *before = take_snapshot(r, EVERYTHING);
            REQUIRE_OK(
                o8_total_grads(&r->config, r->params, r->count, totals.data, &r->workspace, NULL));
            REQUIRE_MATCHES(r, before);
            for (int i = 0; i < 2; i++) sum[i] += array_at(totals, i);
        }
        array_write(totals, sum);
        for (int p = 0; p < CALLS; p++) {
            rig_step(parts[p]);
            REQUIRE_NEAR(rig_step_state(parts[p]).grad_norm, whole->reference_norm, 1e-6);
            REQUIRE_EQUAL(rig_step_state(parts[p]).loss_scale, step < 3 ? 4 : 2);
        }
    }
    for (int k = 0; k < TENSORS; k++) {
        REQUIRE_EQUAL(slot_header(split[k]).step, 4);
        REQUIRE_AT_MOST(relative_error(split[k]->weight, whole->slots[k]->reference->weight, NULL),
                        1e-5);
    }
    array_put(totals, 0, NAN);
    rig_step(parts[0]);
    REQUIRE_EQUAL(slot_header(split[0]).step, 4);
}
END_TEST

/* Squares of these leave fp32's range at both ends. */
static const double magnitudes[] = {1e-30, 1e-20, 1e-3, 1, 1e19, 1e30};

START_TEST(global_norm_holds_over_the_whole_range) {
    double grad = round_to(O8_BF16, magnitudes[_i]), norm = 100 * grad;
    describe_case("gradient %g", grad);
    rig *r = rig_new(_i % LEVEL_COUNT);
    r->config.max_grad_norm = 2;
    o8_tensor mixed = shaped(O8_F32, 10, 360);
    mixed.grad_dtype = O8_BF16;
    rig_add(r, unit_sgd(100), mixed);
    rig_add(r, unit_sgd(100), shaped(O8_F32, 1, 6400));
    rig_add(r, unit_sgd(100), shaped(O8_F32, 1, 500))->tensor.grad = NULL;
    rig_run(r, grad, 1);
    REQUIRE_NEAR(rig_step_state(r).grad_norm, norm, 1e-6);
    for (int k = 0; k < 2; k++) {
        REQUIRE_ALL_NEAR(r->slots[k]->weight, -grad * fmin(1, 2 / (norm + 1e-6)), 1e-6);
        REQUIRE_ALL_NEAR(r->slots[k]->grad, grad, 0);
    }
}
END_TEST

START_TEST(a_norm_under_the_limit_changes_no_bit) {
    rig *rigs[] = {rig_new(CORE), rig_new(CORE)};
    rigs[1]->config.max_grad_norm = 1000;
    for (int k = 0; k < 2; k++) {
        slot_fill(rig_add_flat(rigs[k], variant_options(_i), O8_BF16), 1);
        rig_run_noisy(rigs[k], &(rng){17}, 1, 3);
    }
    REQUIRE_MATCHES(rigs[1], take_snapshot(rigs[0], WEIGHTS | STATE));
}
END_TEST

static const int percentiles[] = {0, 5, 50, 99};

/* Long enough for the history to wrap twice, with ties, zeros and a drifting scale. */
START_TEST(percentile_follows_the_last_100_norms) {
    rig *r = rig_new(_i % LEVEL_COUNT);
    r->mirrored = true;
    const slot *s = rig_add(r, unit_sgd(percentiles[_i]), shaped(O8_F32, 1, 4));
    rng noise = {18};
    double before = 0;
    for (int step = 0; step < 260; step++) {
        describe_case("percentile %d, step %d", percentiles[_i], step);
        slot_fill(s, 0);
        rig_run(r, random_below(&noise, 20) * pow(2, step / 50 % 3), 1);
        REQUIRE_ALL_NEAR(s->weight, s->reference->weight[0] - before, 1e-6);
        before = s->reference->weight[0];
    }
}
END_TEST

START_TEST(a_first_gradient_of_zero_erases_nothing) {
    rig *r = rig_new(_i);
    o8_options options = plain_adamw();
    options.percentile_clipping = 5;
    const slot *s = rig_add_flat(r, options, O8_F32);
    rig_run(r, 0, 1);
    rig_run(r, 1, 1);
    REQUIRE_ALL_NEAR(s->weight, -1e-3 * (0.1 / 0.19) / sqrt(0.001 / 0.001999), 1e-5);
}
END_TEST

START_TEST(clipping_comes_before_the_overflow_test) {
    rig *r = rig_new(_i);
    const slot *s = rig_add_flat(r, unit_sgd(5), O8_F32);
    rig_run(r, 1, 1);
    rig_run(r, 1e25, 1);
    REQUIRE_ALL_NEAR(s->weight, -2, 1e-6);
    REQUIRE_EQUAL(slot_header(s).nonfinite, 0);
}
END_TEST

SUITE(clipping) {
    add_test(suite, all_stages_combine_as_in_the_reference, 2 * path_count(), QUICK);
    add_test(suite, a_step_in_two_calls_clips_and_skips_as_one, path_count(), QUICK);
    add_test(suite, global_norm_holds_over_the_whole_range, COUNT(magnitudes), QUICK);
    add_test(suite, a_norm_under_the_limit_changes_no_bit, path_count(), QUICK);
    add_test(suite, percentile_follows_the_last_100_norms, COUNT(percentiles), QUICK);
    add_test(suite, a_first_gradient_of_zero_erases_nothing, LEVEL_COUNT, QUICK);
    add_test(suite, clipping_comes_before_the_overflow_test, LEVEL_COUNT, QUICK);
}
