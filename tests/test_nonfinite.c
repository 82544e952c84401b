/* Single elements that cannot take a step, when the step as a whole goes ahead. */
#include "support/snapshot.h"

static const double bad_grads[] = {NAN, INFINITY, -INFINITY, 1e20, -3e38};
enum { BAD = 300 };

START_TEST(one_bad_element_spares_its_neighbours) {
    rig *r = rig_new(_i % LEVEL_COUNT);
    const slot *s = rig_add_flat(r, plain_adamw(), O8_F32);
    rig_run(r, 0.01, 10);
    array_put(s->grad, BAD, bad_grads[_i]);
    rig_step(r);
    rig_run(r, 0.01, 9);
    REQUIRE_ALL_NEAR(array_slice(s->weight, 0, BAD), -0.020, 0.01);
    REQUIRE_ALL_NEAR(array_slice(s->weight, BAD + 1, FLAT_SIZE - BAD - 1), -0.020, 0.01);
    REQUIRE_NEAR(array_at(s->weight, BAD), -0.019, 0.02);
    REQUIRE_EQUAL(slot_header(s).nonfinite, 1);
    REQUIRE_EQUAL(slot_header(s).step, 20);
}
END_TEST

static const struct {
    o8_dtype dtype;
    settings changes;
    double rounding; /* of a state value, relative to the largest */
} formats[] = {
    {O8_F32, {OPTION(state_bits, 32)}, 0},
    {O8_F32, {OPTION(state_bits, 8)}, 0.03},
    {O8_BF16, {OPTION(state_bits, 8), OPTION(codec, O8_CODEC_DYNAMIC)}, 0.03},
    {O8_BF16, {OPTION(state_bits, 32), OPTION(rounding, O8_ROUND_RESIDUAL8)}, 0},
    {O8_F16, {OPTION(state_bits, 32), OPTION(rounding, O8_ROUND_MASTER)}, 0},
};

static double largest_magnitude(array a) {
    const double *values = array_read(a);
    double largest = 0;
    for (int64_t i = 0; i < a.size; i++) largest = fmax(largest, fabs(values[i]));
    return largest;
}

START_TEST(bad_elements_keep_weight_and_state) {
    int index = _i / COUNT(formats), format = _i % COUNT(formats);
    describe_case("%s, format %d", variants[index].name, format);
    o8_options options = variant_options(index);
    options.weight_decay = 0.1;
    apply_settings(&options, formats[format].changes);
    rig *r = rig_new(_i % LEVEL_COUNT);
    const slot *s = rig_add(r, options, shaped(formats[format].dtype, 1, 520));
    rng noise = {3};
    slot_randomize(s, &noise, 1);
    rig_run_noisy(r, &noise, 1, 5);

    /* In full blocks and in the tail. LARS's trust ratio tames a finite gradient. */
    const int places[COUNT(bad_grads)] = {0, 255, 519, 300, 513};
    int bad_count = options.rule == O8_LARS ? 3 : COUNT(bad_grads);
    array weights = slot_master(s), states[O8_MAX_STATES];
    for (int i = 0; i < s->state.count; i++) states[i] = slot_state(s, s->state.names[i]);
    for (int k = 0; k < bad_count; k++) array_put(s->grad, places[k], bad_grads[k]);
    rig_step(r);

    array new_weights = slot_master(s);
    REQUIRE_TRUE(array_is_finite(new_weights) && !same_bits(new_weights, weights));
    REQUIRE_EQUAL(slot_header(s).nonfinite, bad_count);
    REQUIRE_EQUAL(rig_step_state(r).nonfinite, bad_count);
    for (int k = 0; k < bad_count; k++)
        REQUIRE_EQUAL(array_at(new_weights, places[k]), array_at(weights, places[k]));
    for (int i = 0; i < s->state.count; i++) {
        array now = slot_state(s, s->state.names[i]);
        REQUIRE_TRUE(array_is_finite(now));
        double allowed = formats[format].rounding * largest_magnitude(now);
        /* Adam's v^ is what stays, so v grows with its bias correction. */
        bool corrected = strstr(s->state.names[i], "exp_avg_sq");
        float growth = corrected ? (1 - pow(options.beta2, 6)) / (1 - pow(options.beta2, 5)) : 1;
        for (int k = 0; k < bad_count; k++) {
            float expected = (float)array_at(states[i], places[k]) * growth;
            REQUIRE_AT_MOST(fabs(array_at(now, places[k]) - expected), allowed);
        }
    }
}
END_TEST

/* The reference leaves the same elements out of its norms and ratios. */
START_TEST(sums_leave_bad_elements_out) {
    describe_case("%s", variants[_i / 2].name);
    o8_options options = brisk_options(_i / 2);
    options.percentile_clipping = 50;
    rig *r = rig_new(CORE);
    r->mirrored = true;
    r->config.max_grad_norm = 15;
    const slot *s = rig_add(r, options, shaped(_i % 2 ? O8_F64 : O8_F32, 1, 600));
    rng noise = {4};
    slot_randomize(s, &noise, 0.01);
    const double *start = array_read(s->weight);
    for (int step = 0; step < 6; step++) {
        array_randomize(s->grad, &noise, 0.3 * (1 + step));
        array_put(s->grad, random_below(&noise, 600), bad_grads[step % 3]);
        rig_step(r);
        REQUIRE_NEAR(rig_step_state(r).grad_norm, r->reference_norm, 1e-6);
    }
    REQUIRE_AT_MOST(relative_error(s->weight, s->reference->weight, start), 1e-5);
    REQUIRE_EQUAL(slot_header(s).nonfinite, 6);
}
END_TEST

START_TEST(a_bad_weight_stays_one_element) {
    describe_case("%s", variants[_i].name);
    o8_options options = variant_options(_i);
    options.weight_decay = 0.1;
    options.decoupled_weight_decay = _i % 2;
    rig *r = rig_new(CORE);
    const slot *s = rig_add_flat(r, options, O8_F32);
    slot_fill(s, 1);
    array_put(s->weight, 0, INFINITY);
    array_put(s->weight, 1, NAN);
    rig_run(r, 1, 3);
    array rest = array_slice(s->weight, 2, FLAT_SIZE - 2);
    REQUIRE_TRUE(array_is_finite(rest) && array_mean(rest) < 1);
    REQUIRE_TRUE(isinf(array_at(s->weight, 0)));
    REQUIRE_EQUAL(slot_header(s).nonfinite, 6);
}
END_TEST

/* Such as a mask of -inf. Its second moment stays zero, which must not enter StableAdamW's mean. */
START_TEST(bad_weights_do_not_slow_the_rest) {
    enum { MASKED = FLAT_SIZE / 8 };
    describe_case("%s", variants[_i].name);
    rig *r = rig_new(CORE);
    const slot *clean = rig_add_flat(r, variant_options(_i), O8_F32);
    const slot *masked = rig_add_flat(r, variant_options(_i), O8_F32);
    slot_fill(clean, 1);
    slot_fill(masked, 1);
    array_fill(array_slice(masked->weight, 0, MASKED), -INFINITY);
    rig_run(r, 1, 30);
    REQUIRE_NEAR(1 - array_mean(array_slice(masked->weight, MASKED, FLAT_SIZE - MASKED)),
                 1 - array_mean(clean->weight), 0.01);
}
END_TEST

START_TEST(f64_has_its_own_range) {
    rig *r = rig_new(_i);
    const slot *s = rig_add(r, plain_adamw(), shaped(O8_F64, 1, 2));
    array_write(s->grad, (const double[]){1e100, 1e200});
    rig_step(r);
    REQUIRE_NEAR(array_at(s->weight, 0), -1e-3, 1e-12);
    REQUIRE_EQUAL(array_at(s->weight, 1), 0);
    REQUIRE_EQUAL(slot_header(s).nonfinite, 1);
}
END_TEST

static rig *with_steps_of_nothing(int seed, int wasted_steps) {
    static const o8_dtype dtypes[] = {O8_F32, O8_BF16, O8_F16, O8_F64};
    rng draw = {(uint64_t)seed};
    o8_options options = variant_options(seed % path_count());
    o8_dtype dtype = dtypes[random_below(&draw, COUNT(dtypes))];
    options.percentile_clipping = one_in(&draw, 2) ? 100 : 30;
    options.min_8bit_size = 600;
    rig *r = rig_new(seed % LEVEL_COUNT);
    const slot *s = rig_add(r, options, shaped(dtype, 1, 1 + random_below(&draw, 3000)));
    slot_randomize(s, &draw, 1);
    rig_run_noisy(r, &draw, 1, random_below(&draw, 4));
    for (int step = 0; step < wasted_steps; step++) rig_run(r, bad_grads[step % 3], 1);
    rig_run_noisy(r, &draw, 1, 3);
    return r;
}

START_TEST(a_step_without_a_finite_gradient_leaves_only_its_count) {
    describe_case("seed %d", _i);
    const slot *clean = with_steps_of_nothing(_i, 0)->slots[0];
    const rig *r = with_steps_of_nothing(_i, 5);
    REQUIRE_TRUE(same_bits(r->slots[0]->weight, clean->weight));
    REQUIRE_EQUAL(slot_header(r->slots[0]).step, slot_header(clean).step);
    REQUIRE_EQUAL(slot_header(r->slots[0]).nonfinite, 5 * clean->weight.size);
    REQUIRE_EQUAL(rig_step_state(r).nonfinite, 5 * clean->weight.size);
}
END_TEST

static const int lone_places[] = {1, 15, 16, 511, 512, 1300};

START_TEST(one_finite_gradient_makes_a_step) {
    rig *r = rig_new(CORE);
    r->config.zero_grad = true;
    const slot *s = rig_add(r, plain_adamw(), shaped(_i % 4, 1, 1301));
    rig_run(r, NAN, 1);
    REQUIRE_ALL_NEAR(s->grad, 0, 0);
    array_fill(s->grad, NAN);
    array_put(s->grad, lone_places[_i], 1);
    rig_step(r);
    REQUIRE_EQUAL(slot_header(s).step, 1);
    REQUIRE_NEAR(array_at(s->weight, lone_places[_i]), -1e-3, 0.01);
}
END_TEST

/* Every other element is left out for long. Then all get the same noise again. */
START_TEST(elements_come_back_with_ordinary_updates) {
    enum { SIZE = 2 * O8_BLOCK_SIZE, BEFORE = 200, AWAY = 30000, AFTER = 20 };
    o8_options options = variant_options(_i / 2);
    options.state_bits = 8;
    options.codec = _i % 2;
    options.weight_decay = 0;
    describe_case("%s, %s", variants[_i / 2].name, o8_codec_name(options.codec));
    rig *r = rig_new(CORE);
    const slot *s = rig_add(r, options, shaped(O8_F32, 1, SIZE));
    rng noise = {(uint64_t)_i};
    double grad[SIZE], weight[SIZE], squares[2] = {0}, largest[2] = {0};
    for (int step = 0; step < BEFORE + AWAY + AFTER; step++) {
        bool is_away = step >= BEFORE && step < BEFORE + AWAY, is_after = step >= BEFORE + AWAY;
        for (int i = 0; i < SIZE; i++)
            grad[i] = is_away && i % 2 ? NAN : 1e-3 * random_signed(&noise);
        array_write(s->grad, grad);
        if (is_after) slot_fill(s, 0);
        rig_step(r);
        if (!is_after) continue;
        array_read_into(s->weight, weight);
        for (int i = 0; i < SIZE; i++) {
            squares[i % 2] += weight[i] * weight[i];
            largest[i % 2] = fmax(largest[i % 2], fabs(weight[i]));
        }
    }
    double typical = sqrt(squares[1] / squares[0]);
    report("typical %.2f, largest %.2f", typical, largest[1] / largest[0]);
    /* Adagrad's sum rightly has only the steps that an element took. */
    double expected = options.rule == O8_ADAGRAD ? sqrt((double)AWAY / BEFORE) : 1;
    REQUIRE_NEAR(typical, expected, 0.2);
    REQUIRE_AT_MOST(largest[1] / largest[0], 1.5 * expected);
}
END_TEST

/* It has no moments to keep, and so is like any element whose gradient has been zero so far. */
START_TEST(an_element_left_out_from_the_start_begins_as_an_unused_one) {
    enum { AWAY = 1000, AFTER = 20 };
    o8_options options = plain_adamw();
    options.state_bits = _i ? 8 : 32;
    rig *r = rig_new(CORE);
    const slot *s = rig_add(r, options, shaped(O8_F32, 1, 3));
    array_write(s->grad, (const double[]){NAN, 0, 1});
    for (int step = 0; step < AWAY; step++) rig_step(r);
    rig_run(r, 1, AFTER);
    double way = 0;
    for (int t = 1; t <= AFTER; t++)
        way -= 1e-3 * (1 - pow(0.9, t)) * sqrt((1 - pow(0.999, AWAY + t)) / (1 - pow(0.999, t)));
    for (int i = 0; i < 2; i++) REQUIRE_NEAR(array_at(s->weight, i), way, _i ? 0.01 : 1e-5);
}
END_TEST

SUITE(nonfinite) {
    add_test(suite, an_element_left_out_from_the_start_begins_as_an_unused_one, 2, SLOW);
    add_test(suite, a_step_without_a_finite_gradient_leaves_only_its_count, 4 * path_count(),
             QUICK);
    add_test(suite, one_finite_gradient_makes_a_step, COUNT(lone_places), QUICK);
    add_test(suite, elements_come_back_with_ordinary_updates, 2 * path_count(), LONG);
    add_test(suite, one_bad_element_spares_its_neighbours, COUNT(bad_grads), QUICK);
    add_test(suite, bad_elements_keep_weight_and_state, path_count() * COUNT(formats), QUICK);
    add_test(suite, sums_leave_bad_elements_out, 2 * path_count(), QUICK);
    add_test(suite, a_bad_weight_stays_one_element, path_count(), QUICK);
    add_test(suite, bad_weights_do_not_slow_the_rest, path_count(), QUICK);
    add_test(suite, f64_has_its_own_range, LEVEL_COUNT, QUICK);
}
