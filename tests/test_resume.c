/* State is plain bytes: copied anywhere, it carries on as if the run had never stopped. */
#include "support/snapshot.h"

static rig *every_format(o8_device device, api_level level, int index) {
    rig *r = rig_on(device, level);
    r->config.dynamic_loss_scale = true;
    r->config.loss_scale = 4;
    r->config.growth_interval = 3;
    rng noise = {9};
    for (int k = 0; k < 8; k++) {
        o8_dtype dtype = k % (O8_F64 + 1);
        o8_options options = variant_options(index);
        options.percentile_clipping = 30;
        options.min_8bit_size = k == 4 ? FLAT_SIZE : 0;
        if (k > 4 && dtype != O8_F64) options.codec = O8_CODEC_DYNAMIC;
        if (dtype_bytes(dtype) == 2) options.rounding = (index + k) % (O8_ROUND_MASTER + 1);
        slot_randomize(rig_add(r, options, shaped(dtype, 2, 300)), &noise, 1);
    }
    return r;
}

static void require_exact_resume(int index, o8_device from, o8_device to) {
    describe_case("%s", variants[index].name);
    rig *straight = every_format(from, index % LEVEL_COUNT, index);
    rig *resumed = every_format(to, index / 2 % LEVEL_COUNT, index);
    rng noise = {10};
    rig_run_noisy(straight, &noise, 1, 5);
    restore_snapshot(resumed, take_snapshot(straight, EVERYTHING));
    rng same_noise = noise;
    rig_run_noisy(straight, &noise, 1, 5);
    rig_run_noisy(resumed, &same_noise, 1, 5);
    REQUIRE_MATCHES(resumed, take_snapshot(straight, EVERYTHING));
    REQUIRE_EQUAL(slot_header(resumed->slots[0]).step, 10);
}

START_TEST(resumes_from_the_cpu) { require_exact_resume(_i, cpu_device, test_device); }
END_TEST

START_TEST(resumes_on_the_cpu) { require_exact_resume(_i, test_device, cpu_device); }
END_TEST

/* The first counts that bf16, fp32 and 32-bit integers cannot hold. */
static const int64_t late_steps[] = {257, (1 << 24) + 1, (INT64_C(1) << 32) + 1};

START_TEST(late_steps_count_exactly) {
    int64_t step = late_steps[_i / LEVEL_COUNT];
    rig *r = rig_new(_i % LEVEL_COUNT);
    const slot *s = rig_add_flat(r, plain_adamw(), O8_F32);
    /* The moments that a gradient of 1 would have left. */
    array square = array_new(test_device, O8_F32, FLAT_SIZE, 0);
    array average = array_new(test_device, O8_F32, FLAT_SIZE, 0);
    array_fill(square, 1 - pow(0.999, (double)step));
    array_fill(average, 1 - pow(0.9, (double)step));
    const float *values[O8_MAX_STATES] = {square.data, average.data};
    REQUIRE_OK(o8_state_from_f32(test_device, &s->param, values, step, NULL));
    rig_run(r, 1, 1);
    REQUIRE_EQUAL(slot_header(s).step, step + 1);
    REQUIRE_ALL_NEAR(s->weight, -1e-3, 0.005);
}
END_TEST

/* The adaptive codec stores the first moment as a ratio that involves eps. */
START_TEST(a_new_eps_leaves_the_moments) {
    rig *r = rig_new(_i);
    slot *s = rig_add_flat(r, plain_adamw(), O8_F32);
    rig_run(r, 1e-3, 1);
    s->options.eps = 1;
    REQUIRE_NEAR(array_mean(slot_state(s, "exp_avg")), 1e-4, 0.005);
    rig_step(r);
    REQUIRE_NEAR(array_mean(slot_state(s, "exp_avg")), 1.9e-4, 0.005);
}
END_TEST

SUITE(resume) {
    add_test(suite, resumes_from_the_cpu, path_count(), QUICK);
    if (testing_cuda()) add_test(suite, resumes_on_the_cpu, path_count(), QUICK);
    add_test(suite, late_steps_count_exactly, COUNT(late_steps) * LEVEL_COUNT, QUICK);
    add_test(suite, a_new_eps_leaves_the_moments, LEVEL_COUNT, QUICK);
}
