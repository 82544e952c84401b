/* Gradients that are known to break 8-bit optimizers. The right values are AdamW's in float64.
 * Each test runs once for each API level. */
#include "support/rig.h"

/* The first element of each block is its leader. */
static void set_grad(const slot *s, double leaders, double rest) {
    double grad[FLAT_SIZE];
    for (int i = 0; i < FLAT_SIZE; i++) grad[i] = i % O8_BLOCK_SIZE ? rest : leaders;
    array_write(s->grad, grad);
}

static void run_leaders(rig *r, double leaders, double rest, int steps) {
    set_grad(r->slots[0], leaders, rest);
    for (int step = 0; step < steps; step++) rig_step(r);
}

/* How far one more step moves the elements that are not leaders. */
static array moves_of_rest(rig *r, double leaders, double rest) {
    double *moves = array_read(r->slots[0]->weight);
    run_leaders(r, leaders, rest, 1);
    const double *after = array_read(r->slots[0]->weight);
    array result = {cpu_device, O8_F64, 0, moves};
    for (int i = 0; i < FLAT_SIZE; i++)
        if (i % O8_BLOCK_SIZE) moves[result.size++] = moves[i] - after[i];
    return result;
}

static rig *flat_adamw(api_level level) {
    rig *r = rig_new(level);
    rig_add_flat(r, plain_adamw(), O8_F32);
    return r;
}

START_TEST(small_moment_beside_large_does_not_explode) {
    rig *r = flat_adamw(_i);
    run_leaders(r, 1, 1e-4, 1);
    REQUIRE_ALL_NEAR(moves_of_rest(r, 0, 0), 6.7e-4, 0.05);
}
END_TEST

START_TEST(second_moment_does_not_stick) {
    rig *r = flat_adamw(_i);
    run_leaders(r, 1, 1, 1000);
    run_leaders(r, 1, 0, 2000);
    REQUIRE_NEAR(array_mean(moves_of_rest(r, 1, 1)), 3.3e-4, 0.05);
}
END_TEST

START_TEST(zero_gradient_keeps_bits_beside_others) {
    static const double pattern[] = {1, -0.3, 0, 0};
    static const o8_dtype dtypes[] = {O8_F32, O8_BF16};
    rig *r = rig_new(_i % LEVEL_COUNT);
    o8_options options = plain_adamw();
    options.codec = _i / LEVEL_COUNT;
    double grad[FLAT_SIZE];
    for (int i = 0; i < FLAT_SIZE; i++) grad[i] = pattern[i % 4];
    for (int k = 0; k < COUNT(dtypes); k++) {
        const slot *s = rig_add_flat(r, options, dtypes[k]);
        slot_fill(s, 0.25 * k);
        array_write(s->grad, grad);
    }
    for (int step = 0; step < 500; step++) rig_step(r);
    for (int k = 0; k < COUNT(dtypes); k++) {
        const double *weights = array_read(r->slots[k]->weight);
        for (int i = 0; i < FLAT_SIZE; i++) {
            bool kept = weights[i] == 0.25 * k && !signbit(weights[i]);
            REQUIRE(kept == (grad[i] == 0), "weight %d is %g", i, weights[i]);
        }
    }
}
END_TEST

START_TEST(gradient_near_eps) {
    rig *r = flat_adamw(_i);
    rig_run(r, 5e-7, 100);
    REQUIRE_ALL_NEAR(r->slots[0]->weight, -0.0980, 0.02);
}
END_TEST

START_TEST(vanishing_gradients_stay_finite) {
    static const double grads[] = {0, 1e-20, 1e-40};
    describe_case("%s", variants[_i].name);
    rig *r = rig_new(_i % LEVEL_COUNT);
    o8_options options = variant_options(_i);
    for (int k = 0; k < 2 * COUNT(grads); k++) {
        options.codec = k % 2;
        array_fill(rig_add_flat(r, options, O8_F32)->grad, grads[k / 2]);
    }
    for (int step = 0; step < 3; step++) rig_step(r);
    for (size_t k = 0; k < r->count; k++) {
        const slot *s = r->slots[k];
        REQUIRE_TRUE(array_is_finite(s->weight));
        for (int i = 0; i < s->state.count; i++) {
            array state = slot_state(s, s->state.names[i]);
            REQUIRE_TRUE(array_is_finite(state));
            if (grads[k / 2] == 0) REQUIRE_ALL_NEAR(state, 0, 0);
        }
    }
}
END_TEST

START_TEST(rare_embedding_row_beside_a_busy_one) {
    rig *r = rig_new(_i);
    const slot *s = rig_add(r, plain_adamw(), shaped(O8_F32, 1024, 64));
    array_fill(array_slice(s->grad, 0, 64), 1);
    array_fill(array_slice(s->grad, 64, 64), 0.01);
    rig_step(r);
    array_fill(array_slice(s->grad, 64, 64), 0);
    for (int step = 1; step < 1000; step++) rig_step(r);
    REQUIRE_ALL_NEAR(array_slice(s->weight, 64, 64), -6.0e-3, 0.05);
}
END_TEST

static double bf16_mean_after_1000_steps(api_level level, o8_options options, double grad) {
    rig *r = rig_new(level);
    const slot *s = rig_add_flat(r, options, O8_BF16);
    slot_fill(s, 1);
    rig_run(r, grad, 1000);
    return array_mean(s->weight);
}

START_TEST(bf16_takes_updates_under_its_spacing) {
    o8_options options = plain_adamw();
    options.lr = 1e-4;
    REQUIRE_NEAR(bf16_mean_after_1000_steps(_i, options, 1), 0.900, 0.003);
    options.rounding = O8_ROUND_NEAREST;
    REQUIRE_EQUAL(bf16_mean_after_1000_steps(_i, options, 1), 1);
}
END_TEST

START_TEST(bf16_decays) {
    o8_options options = plain_adamw();
    options.weight_decay = 0.1;
    REQUIRE_NEAR(bf16_mean_after_1000_steps(_i, options, 0), 0.9048, 0.003);
}
END_TEST

SUITE(numbers) {
    add_test(suite, small_moment_beside_large_does_not_explode, LEVEL_COUNT, QUICK);
    add_test(suite, second_moment_does_not_stick, LEVEL_COUNT, SLOW);
    add_test(suite, zero_gradient_keeps_bits_beside_others, 2 * LEVEL_COUNT, SLOW);
    add_test(suite, gradient_near_eps, LEVEL_COUNT, QUICK);
    add_test(suite, vanishing_gradients_stay_finite, path_count(), QUICK);
    add_test(suite, rare_embedding_row_beside_a_busy_one, LEVEL_COUNT, LONG);
    add_test(suite, bf16_takes_updates_under_its_spacing, LEVEL_COUNT, SLOW);
    add_test(suite, bf16_decays, LEVEL_COUNT, SLOW);
}
