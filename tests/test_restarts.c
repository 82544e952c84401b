/* Rounding when the state is cleared again and again, and for copies of one weight. */
#include "support/rig.h"

static const struct {
    o8_dtype dtype;
    o8_rounding rounding;
    double spacing; /* from 1 to 2 */
} formats[] = {{O8_BF16, O8_ROUND_STOCHASTIC, 0x1p-7},
               {O8_F16, O8_ROUND_STOCHASTIC, 0x1p-10},
               {O8_BF16, O8_ROUND_RESIDUAL8, 0x1p-15}};

static const int periods[] = {1, 5, 50};

/* An fp32 weight gets the same gradients. Independent roundings of steps d, all smaller than the
 * spacing, end with a squared error of at most spacing * sum |d|. Repeated ones end far above it.
 */
START_TEST(rounding_has_no_bias_however_often_state_is_cleared) {
    enum { SIZE = 512, STEPS = 400 };
    rng draw = {(uint64_t)_i};
    int format = random_below(&draw, COUNT(formats)),
        period = periods[random_below(&draw, COUNT(periods))];
    double spacing = formats[format].spacing;
    o8_options options = variant_options(_i % path_count());
    describe_case("%s, format %d, period %d", variants[_i % path_count()].name, format, period);
    options.weight_decay = 0;
    options.state_bits = one_in(&draw, 2) ? 8 : 32;
    options.rounding = formats[format].rounding;
    options.lr = spacing / (options.rule == O8_RMSPROP ? 2000 : 20);
    if (options.rule == O8_LARS) options.trust_coefficient = 0.1;
    rig *r = rig_new(CORE);
    o8_tensor tensor = shaped(formats[format].dtype, 1, SIZE);
    const slot *rounded = rig_add(r, options, tensor);
    tensor.dtype = O8_F32;
    const slot *exact = rig_add(r, options, tensor);
    slot_fill(rounded, 1.5);
    slot_fill(exact, 1.5);

    double grad[SIZE], before[SIZE], now[SIZE], travelled = 0;
    array_read_into(exact->weight, before);
    for (int step = 0; step < STEPS; step++) {
        for (int k = 0; k < 2 && step % period == 0; k++) slot_clear_state(r->slots[k]);
        for (int i = 0; i < SIZE; i++) grad[i] = 0.5 * random_signed(&draw);
        array_write(rounded->grad, grad);
        array_write(exact->grad, grad);
        rig_step(r);
        array_read_into(exact->weight, now);
        for (int i = 0; i < SIZE; i++) travelled += fabs(now[i] - before[i]);
        memcpy(before, now, sizeof before);
    }
    double error = distance(array_read(slot_master(rounded)), now, SIZE);
    report("%.2f of the bound", error / sqrt(spacing * travelled));
    REQUIRE_AT_MOST(error, 1.2 * sqrt(spacing * travelled));
}
END_TEST

/* Only the weights differ from one optimizer's steps to the next's. A gradient of zero is that of
 * an embedding's unused rows. */
static const struct {
    double grad, lr, decay;
    int period, steps;
    double mean;
} repeats[] = {{0, 1e-3, 0.01, 5, 3000, 0.9704}, {1, 1e-4, 0, 1, 1000, 0.9},
               {0, 1e-3, 0.01, 1, 3000, 0.9704}, {1, 1e-5, 0, 1, 3000, 0.97},
               {-1, 1e-5, 0, 200, 3000, 1.03},   {0, 1e-3, 0.1, 1, 1000, 0.9048}};

START_TEST(equal_weights_follow_a_gradient_that_repeats) {
    describe_case("row %d", _i);
    o8_options options = plain_adamw();
    options.lr = repeats[_i].lr;
    options.weight_decay = repeats[_i].decay;
    rig *r = rig_new(CORE);
    const slot *s = rig_add(r, options, shaped(O8_BF16, 16, 256));
    slot_fill(s, 1);
    for (int step = 0; step < repeats[_i].steps; step += repeats[_i].period) {
        slot_clear_state(s);
        rig_run(r, repeats[_i].grad, repeats[_i].period);
    }
    double way = repeats[_i].mean - 1;
    REQUIRE_NEAR(array_mean(s->weight) - 1, way, 0.02);
    /* None runs away: each is within six deviations of a count of independent roundings. */
    double deviation = sqrt(fabs(way) * (way < 0 ? 0x1p-8 : 0x1p-7));
    REQUIRE_ALL_NEAR(s->weight, repeats[_i].mean, 6 * deviation);
}
END_TEST

/* As the first test, but each element has a gradient of its own that never changes. In every other
 * case the blocks also have a small weight, which is sure to move. */
START_TEST(rounding_has_no_bias_when_gradients_repeat_too) {
    enum { SIZE = 16 * O8_BLOCK_SIZE, STEPS = 600 };
    rng draw = {(uint64_t)_i};
    int format = random_below(&draw, COUNT(formats)),
        period = periods[random_below(&draw, COUNT(periods))];
    double spacing = formats[format].spacing;
    o8_options options = variant_options(_i / 2);
    describe_case("%s, format %d, period %d", variants[_i / 2].name, format, period);
    options.weight_decay = 0;
    options.state_bits = 32;
    options.rounding = formats[format].rounding;
    options.lr = spacing / (options.rule == O8_RMSPROP ? 400 : 50);
    if (options.rule == O8_LARS) options.trust_coefficient = 0.3;
    rig *r = rig_new(CORE);
    o8_tensor tensor = shaped(formats[format].dtype, 1, SIZE);
    const slot *rounded = rig_add(r, options, tensor);
    tensor.dtype = O8_F32;
    const slot *exact = rig_add(r, options, tensor);
    array_randomize(rounded->grad, &draw, 1);
    array_write(exact->grad, array_read(rounded->grad));
    for (int k = 0; k < 2; k++) {
        slot_fill(r->slots[k], 1.5);
        for (int i = 0; i < SIZE && _i % 2; i += O8_BLOCK_SIZE)
            array_put(r->slots[k]->weight, i, 0);
    }
    const double *start = array_read(exact->weight);
    for (int step = 0; step < STEPS; step++) {
        for (int k = 0; k < 2 && step % period == 0; k++) slot_clear_state(r->slots[k]);
        rig_step(r);
    }
    const double *end = array_read(exact->weight), *weight = array_read(slot_master(rounded));
    double travelled = 0, along = 0;
    for (int i = 0; i < SIZE; i++) {
        travelled += fabs(end[i] - start[i]);
        along += (weight[i] - start[i]) * (end[i] > start[i] ? 1 : -1);
    }
    report("moved %.3f of the way", along / travelled);
    REQUIRE_NEAR(along, travelled, 0.03);
    /* With one salt for all, the elements' errors are related, and their sum varies more. */
    REQUIRE_AT_MOST(distance(weight, end, SIZE), 1.6 * sqrt(spacing * travelled));
}
END_TEST

/* Momentum far under its block's largest is mostly rounded to zero, and now and then to far more
 * than it is. Each element must get its share of both, whether or not its weight moves each time.
 */
START_TEST(small_momentum_has_no_bias_when_state_is_cleared) {
    enum { SIZE = 16 * O8_BLOCK_SIZE, STEPS = 2000 };
    static const int short_periods[] = {2, 5, 50};
    static const double most_error[] = {0.08, 0.15, 0.42};
    double ratio = _i % 2 ? 1e4 : 1e3;
    o8_dtype dtype = _i / 2 % 2 ? O8_BF16 : O8_F32;
    int period = short_periods[_i / 4];
    describe_case("ratio %g, dtype %d, period %d", ratio, dtype, period);
    o8_options options = o8_default_options(O8_SGD);
    options.momentum = 0.9;
    rig *r = rig_new(CORE);
    const slot *s = rig_add(r, options, shaped(dtype, 1, SIZE));
    array_fill(s->grad, 0x1p-10);
    for (int i = 0; i < SIZE; i += O8_BLOCK_SIZE) array_put(s->grad, i, 0x1p-10 * ratio);
    double way = 0, momentum = 0;
    for (int step = 0; step < STEPS; step++) {
        if (step % period == 0) slot_clear_state(s);
        momentum = (step % period ? 0.9 * momentum : 0) + 0x1p-10;
        way -= options.lr * momentum;
        rig_step(r);
    }
    double *weight = array_read(s->weight);
    for (int i = 0; i < SIZE; i += O8_BLOCK_SIZE) weight[i] = way;
    double sum = 0, squares = 0;
    for (int i = 0; i < SIZE; i++) {
        sum += weight[i];
        squares += (weight[i] - way) * (weight[i] - way);
    }
    double error = sqrt(squares / SIZE) / -way;
    report("moved %.3f of the way, error %.2f", sum / SIZE / way, error);
    REQUIRE_NEAR(sum / SIZE, way, 0.03);
    REQUIRE_AT_MOST(error, most_error[_i / 4] * (ratio > 1e3 ? 1 : 0.6));
}
END_TEST

static const slot *stepped_behind(int others, o8_options options, o8_dtype dtype, api_level level) {
    rig *r = rig_new(level);
    for (int k = 0; k < others; k++) rig_add(r, plain_adamw(), shaped(O8_BF16, 1, 100));
    const slot *s = rig_add(r, options, shaped(dtype, 16, 256));
    rng noise = {7};
    slot_randomize(s, &noise, 0.02);
    for (int step = 0; step < 5; step++) {
        array_randomize(s->grad, &noise, 1e-3);
        rig_step(r);
    }
    return s;
}

/* As a tied weight on two pipeline stages. */
START_TEST(a_weights_place_among_the_tensors_changes_no_bit) {
    describe_case("%s", variants[_i].name);
    o8_options options = variant_options(_i);
    o8_dtype dtype = formats[_i % COUNT(formats)].dtype;
    options.rounding = formats[_i % COUNT(formats)].rounding;
    const slot *first = stepped_behind(0, options, dtype, CORE);
    for (api_level level = 0; level < LEVEL_COUNT; level++)
        REQUIRE_TRUE(same_bits(stepped_behind(2, options, dtype, level)->weight, first->weight));
}
END_TEST

/* Each weight moves by half its spacing, so independent roundings agree half of the time. */
START_TEST(other_gradients_round_independently) {
    o8_options options = o8_default_options(O8_LION);
    options.lr = 0x1p-8;
    rig *r = rig_new(CORE);
    double *weights[2];
    for (int k = 0; k < 2; k++) {
        const slot *s = rig_add_flat(r, options, O8_BF16);
        double *grad = array_read(s->grad);
        rng noise = {(uint64_t)k};
        for (int i = 0; i < FLAT_SIZE; i++) grad[i] = 2 + random_signed(&noise);
        array_write(s->grad, grad);
        slot_fill(s, 1.5);
    }
    rig_step(r);
    int agreeing = 0;
    for (int k = 0; k < 2; k++) weights[k] = array_read(r->slots[k]->weight);
    for (int i = 0; i < FLAT_SIZE; i++) agreeing += weights[0][i] == weights[1][i];
    REQUIRE_NEAR(agreeing, FLAT_SIZE / 2.0, 0.06);
}
END_TEST

SUITE(restarts) {
    add_test(suite, rounding_has_no_bias_however_often_state_is_cleared, 4 * path_count(), LONG);
    add_test(suite, equal_weights_follow_a_gradient_that_repeats, COUNT(repeats), LONG);
    add_test(suite, rounding_has_no_bias_when_gradients_repeat_too, 2 * path_count(), LONG);
    add_test(suite, small_momentum_has_no_bias_when_state_is_cleared, 12, LONG);
    add_test(suite, a_weights_place_among_the_tensors_changes_no_bit, path_count(), QUICK);
    add_test(suite, other_gradients_round_independently, 1, QUICK);
}
