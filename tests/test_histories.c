/* 8-bit state against the float64 reference, on gradients that are anything but fresh noise. */
#include "support/rig.h"

enum { SIZE = 2 * O8_BLOCK_SIZE };

typedef struct history {
    int steps;
    int period;     /* after which the noise repeats; 0 is never */
    double sigma;   /* of the elements' log-normal scales */
    double mean;    /* of every gradient, in units of its scale */
    double noise;   /* likewise */
    double leaders; /* the factor on each block's first element */
} history;

/* The distance from the reference, over the distance that it moved. */
static double error_under(o8_options options, history h) {
    options.state_bits = 8;
    rig *r = rig_new(CORE);
    r->mirrored = true;
    const slot *s = rig_add(r, options, shaped(O8_F32, 1, SIZE));
    const double *start = array_read(s->weight);
    double scale[SIZE];
    double grad[SIZE];
    rng noise = {3};
    for (int i = 0; i < SIZE; i++)
        scale[i] = exp(h.sigma * random_normal(&noise)) * (i % O8_BLOCK_SIZE ? 1 : h.leaders);
    const rng first = noise;
    for (int step = 0; step < h.steps; step++) {
        if (h.period && step % h.period == 0) noise = first;
        for (int i = 0; i < SIZE; i++)
            grad[i] = scale[i] * (h.mean + h.noise * random_normal(&noise));
        array_write(s->grad, grad);
        rig_step(r);
    }
    double error = relative_error(s->weight, s->reference->weight, start);
    report("error %.2f%%", 100 * error);
    return error;
}

/* The golden ratio's multiples nearly repeat at the Fibonacci numbers. */
static const int periods[] = {34, 55, 89, 100, 144, 233};

START_TEST(dither_does_not_resonate_with_a_cycled_data_set) {
    describe_case("period %d", periods[_i]);
    REQUIRE_AT_MOST(error_under(plain_adamw(), (history){10000, periods[_i], 1, 0.3, 1, 1}), 0.044);
}
END_TEST

/* The worst case of the range code: one element stretches its block's grid to the limit. */
START_TEST(a_silent_element_costs_its_block_a_bounded_error) {
    REQUIRE_AT_MOST(error_under(plain_adamw(), (history){1000, 0, 0, 0.3, 1, 1e-9}), 0.077);
}
END_TEST

START_TEST(centered_rmsprop_sees_the_variance_of_a_steady_gradient) {
    o8_options options = o8_default_options(O8_RMSPROP);
    options.centered = true;
    options.codec = _i;
    REQUIRE_AT_MOST(error_under(options, (history){2000, 0, 0, 1, 0.01, 1}), _i ? 0.0065 : 0.0033);
}
END_TEST

/* Errors of single updates, which do not cancel as those of the sum do. A row of 3 has one scale.
 */
static const struct {
    const char *name;
    double decades, dead_scale, most[2];
} uneven_blocks[] = {{"a dead unit", 0, 1e-9, {0.135, 0.041}},
                     {"rows spread by a decade", 1, 1, {0.12, 0.5}},
                     {"rows spread by two", 2, 1, {0.18, 0.9}}};

START_TEST(uneven_blocks_have_the_stated_error) {
    enum { LENGTH = 24 * O8_BLOCK_SIZE, STEPS = 4000, COUNTED = 2000 };
    int kind = _i / 2;
    o8_options options = plain_adamw();
    options.codec = _i % 2;
    describe_case("%s, %s", uneven_blocks[kind].name, o8_codec_name(options.codec));
    rig *r = rig_new(CORE);
    o8_tensor tensor = shaped(O8_F32, LENGTH / 3, 3);
    const slot *coded = rig_add(r, options, tensor);
    tensor.state_bits = 32;
    const slot *exact = rig_add(r, options, tensor);
    double *scale = array_read(coded->grad), *grad = array_read(coded->grad);
    double *update = array_read(coded->grad), *exact_update = array_read(coded->grad);
    rng noise = {5};
    for (int i = 0; i < LENGTH; i++)
        scale[i] = i % 3 ? scale[i - 1]
                         : 1e-3 * pow(10, uneven_blocks[kind].decades * random_normal(&noise));
    for (int i = 0; i < LENGTH; i += O8_BLOCK_SIZE) scale[i] *= uneven_blocks[kind].dead_scale;
    double error = 0, size = 0;
    for (int step = 0; step < STEPS; step++) {
        for (int i = 0; i < LENGTH; i++) grad[i] = scale[i] * random_normal(&noise);
        for (int k = 0; k < 2; k++) {
            array_write(r->slots[k]->grad, grad);
            slot_fill(r->slots[k], 0);
        }
        rig_step(r);
        if (step < STEPS - COUNTED) continue;
        array_read_into(coded->weight, update);
        array_read_into(exact->weight, exact_update);
        error = hypot(error, distance(update, exact_update, LENGTH));
        size = hypot(size, distance(exact_update, NULL, LENGTH));
    }
    report("error %.1f%%", 100 * error / size);
    REQUIRE_AT_MOST(error / size, uneven_blocks[kind].most[options.codec]);
}
END_TEST

static const double neighbours[] = {10, 100, 1e3, 1e4};

typedef struct beside_leaders {
    double ratio, spread; /* of the leaders' gradients to the rest's, and of noise to signal */
    int period;           /* after which the state is cleared; 0 is never */
    int blocks;
} beside_leaders;

/* Each block's first element is the large one. Returns how far the rest move, as a share of what
 * they do with 32-bit state. */
static double share_moved(o8_options options, beside_leaders h, rng *noise) {
    enum { STEPS = 2000 };
    const int length = h.blocks * O8_BLOCK_SIZE;
    options.weight_decay = 0;
    options.lr *= 1e-3; /* LAMB's and LARS's weights would otherwise grow without bound */
    options.state_bits = 8;
    rig *r = rig_new(CORE);
    r->mirrored = !h.period;
    const slot *s = rig_add(r, options, shaped(O8_F32, 1, length));
    options.state_bits = 32;
    const slot *exact = h.period ? rig_add(r, options, shaped(O8_F32, 1, length)) : NULL;
    /* LARS's and LAMB's steps follow the weights' norm. */
    for (size_t k = 0; k < r->count; k++)
        for (int i = 0; i < length; i += O8_BLOCK_SIZE) array_put(r->slots[k]->weight, i, 1);
    double *grad = array_read(s->grad);
    for (int step = 0; step < STEPS; step++) {
        for (int i = 0; i < length; i++)
            grad[i] = 1e-3 * (i % O8_BLOCK_SIZE ? 1 : h.ratio) *
                      (1 + h.spread * 1.7 * random_signed(noise));
        for (size_t k = 0; k < r->count; k++) {
            if (h.period && step % h.period == 0) slot_clear_state(r->slots[k]);
            array_write(r->slots[k]->grad, grad);
        }
        rig_step(r);
    }
    const double *weight = array_read(s->weight);
    const double *right = exact ? array_read(exact->weight) : s->reference->weight;
    double moved = 0, expected = 0;
    for (int i = 0; i < length; i++) {
        if (i % O8_BLOCK_SIZE == 0) continue;
        moved += weight[i];
        expected += right[i];
    }
    report("bias %.2f%%", 100 * (moved / expected - 1));
    return moved / expected;
}

/* Its size is drawn so that the small values fall anywhere between two codes. */
static double drawn_ratio(int index, rng *noise) {
    double ratio = neighbours[index % COUNT(neighbours)];
    return ratio < 1e4 ? ratio * pow(3, random_signed(noise)) : ratio;
}

START_TEST(a_large_neighbour_biases_no_rule) {
    int index = _i / (2 * COUNT(neighbours));
    rng noise = {(uint64_t)_i};
    /* Centered RMSprop divides by the gradient's spread, so it needs one. */
    o8_options options = variant_options(index);
    double spread = _i / COUNT(neighbours) % 2 ? 1 : options.centered ? 0.1 : 0;
    beside_leaders h = {drawn_ratio(_i, &noise), spread, 0, 4};
    describe_case("%s, ratio %g, spread %g", variants[index].name, h.ratio, spread);
    REQUIRE_NEAR(share_moved(options, h, &noise), 1, 0.03);
}
END_TEST

static const beside_leaders rough[] = {
    {1e3, 10, 0, 8}, {1e4, 3, 0, 16}, {1e4, 1, 5, 4}, {1e3, 0.1, 5, 4}};

START_TEST(nor_with_much_noise_or_cleared_state) {
    int index = _i / COUNT(rough);
    beside_leaders h = rough[_i % COUNT(rough)];
    describe_case("%s, ratio %g, spread %g, period %d", variants[index].name, h.ratio, h.spread,
                  h.period);
    REQUIRE_NEAR(share_moved(variant_options(index), h, &(rng){(uint64_t)_i}), 1, 0.03);
}
END_TEST

/* Rounding noise alone makes a sign less often right, so Lion is tried more closely. */
START_TEST(lion_keeps_its_pace_in_any_noise) {
    static const double spreads[] = {3, 6, 10, 30};
    rng noise = {(uint64_t)_i};
    beside_leaders h = {drawn_ratio(_i, &noise), spreads[_i / COUNT(neighbours)], 0, 16};
    describe_case("ratio %g, spread %g", h.ratio, h.spread);
    REQUIRE_NEAR(share_moved(o8_default_options(O8_LION), h, &noise), 1, 0.03);
}
END_TEST

/* One gradient far above the rest leaves a second moment that takes thousands of steps to decay. */
START_TEST(a_spike_does_not_slow_its_neighbours) {
    enum { LENGTH = 8 * O8_BLOCK_SIZE, STEPS = 1500 };
    static const double spikes[] = {1e5, 1e8, 1e12, 1e18};
    static const o8_rule rules[] = {O8_ADAMW, O8_RMSPROP};
    const double spike = spikes[_i % 4];
    const int when = _i / 4 % 2 ? 100 : 0;
    o8_options options = o8_default_options(rules[_i / 8]);
    describe_case("%s, %g in step %d", o8_rule_name(options.rule), spike, when + 1);
    options.weight_decay = 0;
    options.state_bits = 8;
    rig *r = rig_new(CORE);
    r->mirrored = true;
    const slot *s = rig_add(r, options, shaped(O8_F32, 1, LENGTH));
    rng noise = {(uint64_t)_i};
    double grad[LENGTH];
    for (int step = 0; step < STEPS; step++) {
        for (int i = 0; i < LENGTH; i++) grad[i] = 1e-3 * (1 + 1.7 * random_signed(&noise));
        for (int i = 0; i < LENGTH && step == when; i += O8_BLOCK_SIZE) grad[i] = spike;
        array_write(s->grad, grad);
        rig_step(r);
    }
    double expected = 0;
    for (int i = 0; i < LENGTH; i++) expected += s->reference->weight[i] / LENGTH;
    report("bias %.2f%%", 100 * (array_mean(s->weight) / expected - 1));
    REQUIRE_NEAR(array_mean(s->weight), expected, spike > 1e12 ? 0.045 : 0.03);
    REQUIRE_OK(o8_state_check(test_device, &s->param, NULL));
}
END_TEST

SUITE(histories) {
    add_test(suite, a_spike_does_not_slow_its_neighbours, 16, LONG);
    add_test(suite, uneven_blocks_have_the_stated_error, 2 * COUNT(uneven_blocks), LONG);
    add_test(suite, a_large_neighbour_biases_no_rule, 2 * COUNT(neighbours) * path_count(), LONG);
    add_test(suite, nor_with_much_noise_or_cleared_state, COUNT(rough) * path_count(), LONG);
    add_test(suite, lion_keeps_its_pace_in_any_noise, 4 * COUNT(neighbours), LONG);
    add_test(suite, dither_does_not_resonate_with_a_cycled_data_set, COUNT(periods), LONG);
    add_test(suite, a_silent_element_costs_its_block_a_bounded_error, 1, SLOW);
    add_test(suite, centered_rmsprop_sees_the_variance_of_a_steady_gradient, 2, SLOW);
}
