/* Random scenarios. The row number is the seed. Guard bytes are checked after every test. */
#include "support/scenario.h"
#include "support/snapshot.h"

#include <float.h>

static const o8_device portable = {.isa = O8_ISA_PORTABLE, .threads = 1};

static void require_agreement(int seed, bool large) {
    describe_case("seed %d", seed);
    const rig *baseline = scenario_run(scenario_new(portable, CORE, seed, large));
    const snapshot *expected = take_snapshot(baseline, EVERYTHING);
    if (testing_cuda()) {
        REQUIRE_MATCHES(scenario_run(scenario_new(test_device, CORE, seed, large)), expected);
        return;
    }
    static const int thread_counts[] = {1, 2, 3, 7};
    int turn = seed;
    for (o8_isa isa = O8_ISA_BEST; isa <= O8_ISA_NEON; isa++) {
        o8_device device = {.isa = isa};
        if (o8_device_check(device, NULL) != O8_OK) continue;
        /* The best instruction set gets every thread count, and the others take turns. */
        for (int k = 0; k < (isa == O8_ISA_BEST && large ? COUNT(thread_counts) : 1); k++) {
            device.threads = thread_counts[turn++ % COUNT(thread_counts)];
            describe_case("seed %d, isa %d, %d threads", seed, isa, device.threads);
            REQUIRE_MATCHES(scenario_run(scenario_new(device, CORE, seed, large)), expected);
        }
    }
}

START_TEST(back_ends_agree) { require_agreement(_i, false); }
END_TEST

START_TEST(back_ends_agree_on_large_tensors) { require_agreement(1000 + _i, true); }
END_TEST

START_TEST(api_levels_agree) {
    const rig *core = scenario_run(scenario_new(test_device, CORE, 2000 + _i, false));
    const rig *handle = scenario_run(scenario_new(test_device, HANDLE, 2000 + _i, false));
    REQUIRE_MATCHES(handle, take_snapshot(core, WEIGHTS | STATE | GRADS));
    REQUIRE_EQUAL(rig_step_state(handle).grad_norm, rig_step_state(core).grad_norm);
    REQUIRE_EQUAL(rig_step_state(handle).skipped_steps, rig_step_state(core).skipped_steps);
}
END_TEST

START_TEST(finite_where_the_reference_is) {
    scenario s = scenario_new(test_device, CORE, 3000 + _i, false);
    s.rig->mirrored = true;
    const rig *r = scenario_run(s);
    for (size_t k = 0; k < r->count; k++) {
        const slot *t = r->slots[k];
        describe_case("seed %d, tensor %zu, %s", 3000 + _i, k, o8_rule_name(t->options.rule));
        const double *weights = array_read(t->weight), *expected = t->reference->weight;
        for (int64_t i = 0; i < t->weight.size; i++)
            REQUIRE(isfinite(weights[i]) || !(fabs(expected[i]) <= FLT_MAX),
                    "weight %d is %g, not %g", (int)i, weights[i], expected[i]);
        for (int i = 0; i < t->state.count && t->tensor.dtype != O8_F64; i++)
            REQUIRE(array_is_finite(slot_state(t, t->state.names[i])), "%s is not finite",
                    t->state.names[i]);
        if (t->weight.size) REQUIRE_EQUAL(slot_header(t).step, t->reference->step);
    }
}
END_TEST

SUITE(properties) {
    add_test(suite, back_ends_agree, 600, QUICK);
    add_test(suite, back_ends_agree_on_large_tensors, 12, SLOW);
    add_test(suite, api_levels_agree, 100, QUICK);
    add_test(suite, finite_where_the_reference_is, 600, QUICK);
}
