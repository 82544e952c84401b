/* The rounding of 16-bit weights, when the state is cleared again and again, and for copies of one
 * weight. */
#include "support/rig.h"

static void clear(o8_buffer buffer) {
    device_write(test_device, buffer.data, host_alloc(buffer.bytes), buffer.bytes);
}

/* As a new optimizer would have it. A residual is part of the weights, and stays. */
static void clear_state(const slot *s) {
    for (int i = 0; i < s->state.count; i++) clear(s->state.values[i]);
    clear(s->state.scales);
    clear(s->state.header);
}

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
        for (int k = 0; k < 2 && step % period == 0; k++) clear_state(r->slots[k]);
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
    add_test(suite, a_weights_place_among_the_tensors_changes_no_bit, path_count(), QUICK);
    add_test(suite, other_gradients_round_independently, 1, QUICK);
}
