/* A caller's master that does not hold the weights is refused before it can replace them. */
#include "support/rig.h"

enum { SIZE = 140000 }; /* more than one piece */

static o8_options with_master(void) {
    o8_options options = plain_adamw();
    options.rounding = O8_ROUND_MASTER;
    return options;
}

static const struct pair {
    double weight, master;
    o8_dtype dtype;
    bool matches;
} pairs[] = {
    {1, 0, O8_BF16, false},          {0, 1, O8_BF16, false},
    {1, -1, O8_BF16, false},         {1, 1 + 0x1p-7, O8_BF16, false},
    {1, 1 - 0x1p-8, O8_BF16, false}, {1, NAN, O8_BF16, false},
    {NAN, 1, O8_BF16, false},        {INFINITY, 1, O8_BF16, false},
    {1, INFINITY, O8_BF16, false},   {0, 1e-30, O8_BF16, false},
    {1, 0, O8_F16, false},           {-1, -1 - 0x1p-10, O8_F16, false},
    {0x1p-24, 0, O8_F16, false},     {65504, 65472, O8_F16, false},
    {1, 1.0078, O8_BF16, true},      {-1, -0.9961, O8_BF16, true},
    {NAN, NAN, O8_BF16, true},       {-INFINITY, -INFINITY, O8_BF16, true},
    {-0.0, 0, O8_BF16, true},        {0, 1e-39, O8_BF16, true},
    {0, -5e-8, O8_F16, true},        {65504, 1e6, O8_F16, true},
    {INFINITY, 1e6, O8_F16, true},   {NAN, NAN, O8_F16, true},
};

START_TEST(each_element_is_compared_when_a_tensor_is_added) {
    const struct pair *pair = &pairs[_i];
    describe_case("weight %g, master %g", pair->weight, pair->master);
    rig *r = rig_new(HANDLE);
    const slot *s = rig_add(r, with_master(), shaped(pair->dtype, 1, SIZE));
    array_put(s->weight, SIZE - 1, pair->weight);
    array_put(s->master, SIZE - 1, pair->master);
    if (pair->matches) {
        REQUIRE_OK(o8_master_check(test_device, &s->param, NULL));
        REQUIRE_OK(o8_optimizer_add_tensor(r->handle, 0, &s->tensor, NULL));
    } else {
        REQUIRE_REFUSED(o8_master_check(test_device, &s->param, NULL), "master does not match");
        REQUIRE_REFUSED(o8_optimizer_add_tensor(r->handle, 0, &s->tensor, NULL), TENSOR_NAME,
                        "master does not match", "element 139999");
    }
    REQUIRE_EQUAL(o8_optimizer_tensor_count(r->handle), 1 + pair->matches);
}
END_TEST

/* As on resuming. The gradients take fp16 weights to their subnormals, and past their range. */
START_TEST(what_steps_leave_can_be_added_again) {
    rig *r = rig_new(HANDLE);
    slot *s = rig_add_flat(r, with_master(), _i ? O8_F16 : O8_BF16);
    for (int decade = -9; decade < 7; decade++) {
        s->options.lr = pow(10, decade);
        rig_run_noisy(r, &(rng){(uint64_t)decade}, 1, 1);
        REQUIRE_OK(o8_master_check(test_device, &s->param, NULL));
    }
    REQUIRE_OK(o8_optimizer_add_tensor(r->handle, 0, &s->tensor, NULL));
}
END_TEST

START_TEST(a_cpu_step_refuses_weights_that_were_loaded_alone) {
    rig *r = rig_on(cpu_device, _i % LEVEL_COUNT);
    const slot *s = rig_add_flat(r, with_master(), O8_BF16);
    rig_run(r, 0, _i / LEVEL_COUNT);
    array_fill(s->weight, 1);
    rig_prepare(r);
    REQUIRE_REFUSED(rig_launch(r), TENSOR_NAME, "master does not match");
    REQUIRE_ALL_NEAR(s->weight, 1, 0);
    slot_fill(s, 1);
    rig_run(r, 0, 1);
    REQUIRE_ALL_NEAR(s->weight, 1, 0);
}
END_TEST

START_TEST(a_step_writes_the_weights_of_a_master_that_was_loaded_alone) {
    rig *r = rig_new(HANDLE);
    const slot *s = rig_add_flat(r, with_master(), O8_BF16);
    array_fill(s->master, 1);
    rig_run(r, 0, 1);
    REQUIRE_ALL_NEAR(s->weight, 1, 0);
}
END_TEST

SUITE(masters) {
    add_test(suite, a_step_writes_the_weights_of_a_master_that_was_loaded_alone, 1, QUICK);
    add_test(suite, each_element_is_compared_when_a_tensor_is_added, COUNT(pairs), QUICK);
    add_test(suite, what_steps_leave_can_be_added_again, 2, QUICK);
    add_test(suite, a_cpu_step_refuses_weights_that_were_loaded_alone, 2 * LEVEL_COUNT, QUICK);
}
