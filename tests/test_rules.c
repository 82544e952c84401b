/* Every rule and option with unquantized state, against the float64 reference. */
#include "support/rig.h"

static const struct {
    const char *name;
    settings changes;
} modifiers[] = {
    {"default decay", {{0}}},
    {"maximize", {OPTION(maximize, true)}},
    {"coupled decay", {OPTION(weight_decay, 0.3), OPTION(decoupled_weight_decay, false)}},
    {"decoupled decay", {OPTION(weight_decay, 0.3), OPTION(decoupled_weight_decay, true)}},
    {"maximize, coupled decay",
     {OPTION(maximize, true), OPTION(weight_decay, 0.3), OPTION(decoupled_weight_decay, false)}},
    {"percentile clipping", {OPTION(percentile_clipping, 40)}},
};

enum { STEPS = 20 };

/* The worst element's error, over the root mean square of expected - origin. */
static double worst_error(array actual, const double *expected, const double *origin) {
    const double *values = array_read(actual);
    double worst = 0;
    for (int64_t i = 0; i < actual.size; i++) {
        REQUIRE(isfinite(values[i]), "element %d is not finite", (int)i);
        worst = fmax(worst, fabs(values[i] - expected[i]));
    }
    return worst * sqrt((double)actual.size) / distance(expected, origin, actual.size);
}

static double worst_state_error(const slot *s) {
    double worst = 0, *expected = host_alloc((size_t)s->weight.size * sizeof *expected);
    for (int k = 0; k < s->state.count; k++) {
        const char *name = s->state.names[k];
        for (int64_t i = 0; i < s->weight.size; i++)
            expected[i] = reference_state(s->reference, name, i);
        array actual = {s->weight.device, O8_F64, s->weight.size, s->state.values[k].data};
        if (s->tensor.dtype != O8_F64) actual = slot_state(s, name);
        double error = worst_error(actual, expected, NULL);
        if (!(error <= worst)) worst = error;
    }
    return worst;
}

static void compare(int row, o8_dtype dtype, double bound) {
    int index = row / COUNT(modifiers), modifier = row % COUNT(modifiers);
    describe_case("%s, %s", variants[index].name, modifiers[modifier].name);
    o8_options options = brisk_options(index);
    apply_settings(&options, modifiers[modifier].changes);
    if (options.rule == O8_LARS && options.decoupled_weight_decay) options.weight_decay /= 1000;

    rig *r = rig_new((index + modifier) % LEVEL_COUNT);
    r->mirrored = true;
    rng noise = {(uint64_t)row};
    const slot *s = rig_add(r, options, shaped(dtype, 3, 211));
    slot_randomize(s, &noise, 0.1);
    const double *start = array_read(s->weight);
    /* Gradients that swell and shrink give amsgrad and the clipping rules something to do. */
    for (int step = 0; step < STEPS; step++) rig_run_noisy(r, &noise, 0.5 + step * 3 % 7, 1);

    double weight_error = worst_error(s->weight, s->reference->weight, start);
    double state_error = worst_state_error(s);
    report("weights %.2g, state %.2g", weight_error, state_error);
    REQUIRE_AT_MOST(weight_error, bound);
    REQUIRE_AT_MOST(state_error, bound);
    REQUIRE_EQUAL(slot_header(s).step, STEPS);
}

START_TEST(fp32_agrees_to_rounding) { compare(_i, O8_F32, 2e-5); }
END_TEST

START_TEST(f64_agrees_to_1e_12) { compare(_i, O8_F64, 1e-12); }
END_TEST

/* Zero weights or a zero gradient make a trust ratio 1, and not 0 or NaN. */
START_TEST(trust_ratios_survive_zero_norms) {
    rig *r = rig_new(CORE);
    r->mirrored = true;
    o8_options options = o8_default_options(_i ? O8_LAMB : O8_LARS);
    options.weight_decay = 0.01;
    const slot *zero_weight = rig_add(r, options, shaped(O8_F32, 1, 300));
    const slot *zero_grad = rig_add(r, options, shaped(O8_F32, 1, 300));
    const slot *both_zero = rig_add(r, options, shaped(O8_F32, 1, 300));
    array_fill(zero_weight->grad, 0.5);
    slot_fill(zero_grad, 2);
    rig_step(r);
    REQUIRE_ALL_NEAR(zero_weight->weight, zero_weight->reference->weight[0], 1e-6);
    REQUIRE_ALL_NEAR(zero_grad->weight, zero_grad->reference->weight[0], 1e-6);
    REQUIRE_ALL_NEAR(both_zero->weight, 0, 0);
}
END_TEST

START_TEST(zero_eps_and_zero_gradient_stay_finite) {
    describe_case("%s", variants[_i].name);
    rig *r = rig_new(CORE);
    o8_options options = variant_options(_i);
    options.eps = 0;
    const slot *wide = rig_add(r, options, shaped(O8_F32, 1, 300));
    const slot *narrow = rig_add_flat(r, options, O8_F32);
    rig_run(r, 0, 2);
    REQUIRE_ALL_NEAR(wide->weight, 0, 0);
    REQUIRE_ALL_NEAR(narrow->weight, 0, 0);
    rig_run(r, 1, 1);
    REQUIRE_TRUE(array_mean(wide->weight) < 0);
    REQUIRE_NEAR(array_mean(narrow->weight), array_mean(wide->weight), 1e-3);
}
END_TEST

SUITE(rules) {
    add_test(suite, fp32_agrees_to_rounding, variant_count * COUNT(modifiers), QUICK);
    add_test(suite, f64_agrees_to_1e_12, variant_count * COUNT(modifiers), QUICK);
    add_test(suite, trust_ratios_survive_zero_norms, 2, QUICK);
    add_test(suite, zero_eps_and_zero_gradient_stay_finite, path_count(), QUICK);
}
