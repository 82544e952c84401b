/* 16-bit weights: gradient types, the ways of rounding, and master weights. */
#include "support/snapshot.h"

enum { ROUNDING_COUNT = O8_ROUND_MASTER + 1, SIZE = 1000 };

/* Row numbers run over both 16-bit types, then over whatever else a test varies. */
static o8_dtype half_type(int row) { return row % 2 ? O8_F16 : O8_BF16; }

/* The gap between values of the type in [1, 2). */
static double spacing(o8_dtype dtype) { return dtype == O8_BF16 ? 0x1p-7 : 0x1p-10; }

static rig *one_tensor(api_level level, o8_options options, o8_tensor tensor,
                       o8_rounding rounding) {
    rig *r = rig_new(level);
    options.rounding = rounding;
    options.min_8bit_size = 0;
    rig_add(r, options, tensor);
    return r;
}

/* Steps with weights and gradients that every type holds exactly. */
static const slot *train(rig *r, int steps) {
    const slot *s = r->slots[0];
    rng noise = {13};
    double values[SIZE];
    for (int i = 0; i < SIZE; i++) values[i] = (i % 2 ? -1 : 1) * (1.25 + i % 64 / 128.0);
    array_write(s->weight, values);
    if (s->master.data) array_write(s->master, values);
    for (int step = 0; step < steps; step++) {
        for (int i = 0; i < SIZE; i++) values[i] = (random_below(&noise, 255) - 127) / 64.0;
        array_write(s->grad, values);
        rig_step(r);
    }
    return s;
}

static array trained_in_fp32(o8_options options, int steps) {
    return train(one_tensor(CORE, options, shaped(O8_F32, 1, SIZE), 0), steps)->weight;
}

START_TEST(gradient_type_is_independent) {
    o8_tensor tensor = shaped(_i % 3, 1, SIZE);
    o8_options options = variant_options(_i / 3);
    describe_case("%s, %s", variants[_i / 3].name, dtype_name(tensor.dtype));
    const snapshot *expected = NULL;
    for (tensor.grad_dtype = O8_F32; tensor.grad_dtype < O8_F64; tensor.grad_dtype++) {
        rig *r = one_tensor(tensor.grad_dtype % LEVEL_COUNT, options, tensor, 0);
        train(r, 3);
        if (expected) REQUIRE_MATCHES(r, expected);
        expected = take_snapshot(r, WEIGHTS | STATE);
    }
}
END_TEST

START_TEST(one_step_rounds_once) {
    o8_dtype dtype = half_type(_i);
    o8_rounding rounding = _i / 2;
    describe_case("%s, rounding %d", dtype_name(dtype), rounding);
    o8_options options = o8_default_options(O8_SGD);
    options.lr = 0.03;
    options.weight_decay = 0.1;
    const double *exact = array_read(trained_in_fp32(options, 1));
    const double *weights =
        array_read(train(one_tensor(CORE, options, shaped(dtype, 1, SIZE), rounding), 1)->weight);
    /* A residual may round ties, or what it makes ties, another way than to even. */
    const double reach[ROUNDING_COUNT] = {1, 0.5, 0.5 + 0x1p-8, 0.5, 0.5};
    for (int i = 0; i < SIZE; i++) {
        REQUIRE_AT_MOST(fabs(weights[i] - exact[i]), reach[rounding] * spacing(dtype));
        if (rounding == O8_ROUND_NEAREST || rounding == O8_ROUND_MASTER)
            REQUIRE_EQUAL(weights[i], round_to(dtype, exact[i]));
    }
}
END_TEST

START_TEST(stochastic_rounding_is_unbiased) {
    o8_dtype dtype = half_type(_i);
    /* The last start is subnormal in fp16. */
    const double starts[] = {1.5, -1.5, 0x1.8p-20};
    double start = starts[_i / 2], gap = spacing(dtype);
    if (start == starts[2]) gap = dtype == O8_F16 ? 0x1p-24 : gap * 0x1p-20;
    o8_options options = o8_default_options(O8_SGD);
    for (int sixteenths = 1; sixteenths < 16; sixteenths += 2) {
        options.lr = gap * sixteenths / 16;
        rig *r = rig_new(CORE);
        const slot *s = rig_add_flat(r, options, dtype);
        slot_fill(s, start);
        rig_run(r, 1, 1);
        REQUIRE_AT_MOST(fabs(array_mean(s->weight) - (start - options.lr)) / gap, 0.02);
    }
}
END_TEST

START_TEST(equal_tensors_round_alike) {
    rig *r = rig_new(_i);
    for (int k = 0; k < 2; k++) slot_fill(rig_add_flat(r, plain_adamw(), O8_BF16), 1);
    rig_run(r, 1, 20);
    REQUIRE_TRUE(same_bits(r->slots[0]->weight, r->slots[1]->weight));
    for (int k = 0; k < 2; k++) REQUIRE_NEAR(array_mean(r->slots[k]->weight), 0.98, 1e-3);
}
END_TEST

START_TEST(masters_follow_the_fp32_run) {
    o8_options options = variant_options(_i / 2);
    o8_tensor tensor = shaped(half_type(_i), 1, SIZE);
    describe_case("%s, %s", variants[_i / 2].name, dtype_name(tensor.dtype));
    options.weight_decay = 0.01;
    array exact = trained_in_fp32(options, 10);
    const slot *own = train(one_tensor(HANDLE, options, tensor, O8_ROUND_MASTER), 10);
    REQUIRE_TRUE(same_bits(own->master, exact) && same_bits(slot_master(own), exact));
    const slot *wide = train(one_tensor(CORE, options, tensor, O8_ROUND_RESIDUAL16), 10);
    REQUIRE_TRUE(same_bits(slot_master(wide), exact));
}
END_TEST

START_TEST(eight_more_bits_keep_small_updates) {
    o8_dtype dtype = half_type(_i);
    o8_options options = o8_default_options(O8_SGD);
    options.lr = spacing(dtype) / 10;
    const double *exact = array_read(trained_in_fp32(options, 16));
    const slot *s =
        train(one_tensor(CORE, options, shaped(dtype, 1, SIZE), O8_ROUND_RESIDUAL8), 16);
    /* Sixteen roundings, each of less than 1/256 of the spacing. */
    double error = distance(array_read(slot_master(s)), exact, SIZE) / sqrt(SIZE);
    REQUIRE_AT_MOST(error, sqrt(16) * spacing(dtype) / 256);
}
END_TEST

START_TEST(setting_what_was_got_restores_the_weights) {
    o8_tensor tensor = shaped(half_type(_i), 1, SIZE);
    describe_case("%s, rounding %d", dtype_name(tensor.dtype), _i / 2);
    rig *trained = one_tensor(CORE, o8_default_options(O8_SGD), tensor, _i / 2);
    rig *restored = one_tensor(HANDLE, o8_default_options(O8_SGD), tensor, _i / 2);
    const slot *from = trained->slots[0], *to = restored->slots[0];
    rng noise = {14};
    for (int k = 0; k < 10; k++)
        array_randomize(array_slice(from->weight, 100 * (int64_t)k, 100), &noise, pow(10, k - 7));
    if (from->master.data) array_write(from->master, array_read(from->weight));
    rig_run_noisy(trained, &noise, 1e-3, 3);
    array master = slot_master(from);
    REQUIRE_OK(o8_master_set(test_device, &to->param, master.data, NULL));
    REQUIRE_MATCHES(restored, take_snapshot(trained, WEIGHTS));
    REQUIRE_TRUE(same_bits(slot_master(to), master));
}
END_TEST

START_TEST(a_16_bit_residual_holds_any_fp32_weight) {
    o8_dtype dtype = half_type(_i);
    const slot *s =
        one_tensor(CORE, plain_adamw(), shaped(dtype, 1, SIZE), O8_ROUND_RESIDUAL16)->slots[0];
    int lowest = dtype == O8_F16 ? -17 : -126, binades = dtype == O8_F16 ? 32 : 253;
    rng noise = {15};
    double values[SIZE];
    for (int i = 0; i < SIZE; i++) {
        /* Every third lies halfway between two 16-bit values. */
        double fraction = i % 3 ? fabs(random_signed(&noise)) : (i % 128 + 0.5) * spacing(dtype);
        values[i] = ldexp(i % 2 ? -1 - fraction : 1 + fraction, lowest + i % binades);
    }
    array master = array_new(test_device, O8_F32, SIZE, 0);
    array_write(master, values);
    REQUIRE_OK(o8_master_set(test_device, &s->param, master.data, NULL));
    REQUIRE_TRUE(same_bits(slot_master(s), master));
}
END_TEST

START_TEST(fp16_saturates) {
    o8_options options = o8_default_options(O8_SGD);
    options.lr = 1000;
    for (int sign = -1; sign <= 1; sign += 2) {
        rig *r = one_tensor(CORE, options, shaped(O8_F16, 1, SIZE), _i);
        slot_fill(r->slots[0], sign * 65000);
        rig_run(r, -sign, 2);
        REQUIRE_ALL_NEAR(r->slots[0]->weight, sign * 65504, 0);
    }
}
END_TEST

SUITE(precision) {
    add_test(suite, gradient_type_is_independent, 3 * path_count(), QUICK);
    add_test(suite, one_step_rounds_once, 2 * ROUNDING_COUNT, QUICK);
    add_test(suite, stochastic_rounding_is_unbiased, 2 * 3, QUICK);
    add_test(suite, equal_tensors_round_alike, LEVEL_COUNT, QUICK);
    add_test(suite, masters_follow_the_fp32_run, 2 * path_count(), QUICK);
    add_test(suite, eight_more_bits_keep_small_updates, 2, QUICK);
    add_test(suite, setting_what_was_got_restores_the_weights, 2 * ROUNDING_COUNT, QUICK);
    add_test(suite, a_16_bit_residual_holds_any_fp32_weight, 2, QUICK);
    add_test(suite, fp16_saturates, ROUNDING_COUNT, QUICK);
}
