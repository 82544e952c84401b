/* Choosing a device, and leaving the caller's thread as it was. */
#include "support/scenario.h"
#include "support/snapshot.h"

#include <fenv.h>
#include <pthread.h>
#include <stdio.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

START_TEST(version_has_three_numbers) {
    int length = 0;
    (void)sscanf(o8_version(), "%*[0-9].%*[0-9].%*[0-9]%n", &length);
    REQUIRE_TRUE(length > 0 && o8_version()[length] == '\0');
}
END_TEST

START_TEST(the_best_instruction_set_is_chosen) {
    static const char *const names[] = {NULL, "portable", "avx2", "avx512", "neon"};
    const char *name = NULL, *best = NULL;
    for (o8_isa isa = O8_ISA_PORTABLE; isa <= O8_ISA_NEON; isa++) {
        o8_status status = o8_device_check((o8_device){.isa = isa}, &name);
        if (status != O8_OK) REQUIRE_FAILS(status, O8_UNAVAILABLE, "isa");
        if (status == O8_OK) REQUIRE_TRUE(!strcmp(name, best = names[isa]));
    }
    REQUIRE_OK(o8_device_check(cpu_device, &name));
    REQUIRE_TRUE(best && !strcmp(name, best));
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        REQUIRE_OK(o8_device_check((o8_device){.isa = O8_ISA_AVX2}, NULL));
#elif defined __aarch64__
    REQUIRE_TRUE(!strcmp(name, "neon"));
#endif
    report("%s", name);
}
END_TEST

/* Where CUDA works, a device number that no machine has stands in for the missing driver. */
START_TEST(missing_cuda_is_explained_and_the_cpu_still_works) {
    o8_config config = o8_default_config();
    config.device.kind = O8_CUDA;
    if (o8_device_check(config.device, NULL) == O8_OK) config.device.index = 1000;
    REQUIRE_FAILS(o8_device_check(config.device, NULL), O8_UNAVAILABLE, "CUDA");
    report("%s", o8_last_error());
    o8_options options = plain_adamw();
    o8_optimizer *optimizer = NULL;
    REQUIRE_FAILS(o8_optimizer_create(&optimizer, &options, &config), O8_UNAVAILABLE, "CUDA");

    rig *r = rig_on(cpu_device, CORE);
    const slot *s = rig_add_flat(r, options, O8_F32);
    rig_run(r, 1, 1);
    r->config = config;
    REQUIRE_FAILS(rig_launch(r), O8_UNAVAILABLE, "CUDA");
    REQUIRE_ALL_NEAR(s->weight, -1e-3, 1e-6);
}
END_TEST

/* The control bits of the floating-point unit, after turning on flush-to-zero if asked. */
static uint64_t fp_control(bool flush) {
#ifdef __x86_64__
    enum { FLUSH_RESULTS_AND_INPUTS = 0x8040, EXCEPTION_FLAGS = 0x3f };
    if (flush) _mm_setcsr(_mm_getcsr() | FLUSH_RESULTS_AND_INPUTS);
    return _mm_getcsr() & ~(unsigned)EXCEPTION_FLAGS;
#elif defined __aarch64__
    uint64_t control;
    __asm__ volatile("mrs %0, fpcr" : "=r"(control));
    if (flush) __asm__ volatile("msr fpcr, %0" : : "r"(control |= 1u << 24));
    return control;
#else
    (void)flush;
    return (uint64_t)fegetround();
#endif
}

typedef struct fp_mode {
    int rounding;
    bool flush;
} fp_mode;

typedef struct threaded_step {
    const rig *rig;
    fp_mode mode;
    float *decoded[O8_MAX_STATES]; /* if set, reencode() takes the place of the step */
    o8_status status;
    bool mode_kept;
} threaded_step;

/* Takes the first tensor's state through fp32 and back, which quantizes it afresh. */
static o8_status reencode(const rig *r, float *const values[O8_MAX_STATES]) {
    o8_status status = o8_state_to_f32(test_device, r->params, values, NULL);
    if (status != O8_OK) return status;
    return o8_state_from_f32(test_device, r->params, (const float *const *)values, 1, NULL);
}

static void *take_step(void *argument) {
    threaded_step *step = argument;
    (void)fesetround(step->mode.rounding);
    uint64_t control = fp_control(step->mode.flush);
    step->status = step->decoded[0] ? reencode(step->rig, step->decoded) : rig_launch(step->rig);
    step->mode_kept = fp_control(false) == control && fegetround() == step->mode.rounding;
    return NULL;
}

/* A new thread gets new OpenMP workers, which inherit its mode. */
static pthread_t start_step(threaded_step *step) {
    pthread_t thread;
    REQUIRE_TRUE(pthread_create(&thread, NULL, take_step, step) == 0);
    return thread;
}

static void finish_step(pthread_t thread) { REQUIRE_TRUE(pthread_join(thread, NULL) == 0); }

static const fp_mode modes[] = {
    {FE_TONEAREST, true}, {FE_UPWARD, false}, {FE_DOWNWARD, true}, {FE_TOWARDZERO, false}};

START_TEST(the_callers_fp_mode_is_neither_used_nor_changed) {
    int seed = 4000 + _i;
    bool large = _i < COUNT(modes) && !testing_cuda();
    describe_case("seed %d", seed);
    scenario s = scenario_new(test_device, CORE, seed, large);
    for (int k = 0; k < SCENARIO_STEPS; k++) {
        scenario_draw(&s);
        rig_prepare(s.rig);
        threaded_step step = {.rig = s.rig, .mode = modes[_i % COUNT(modes)]};
        finish_step(start_step(&step));
        REQUIRE_TRUE(step.status == O8_OK && step.mode_kept);
    }
    const rig *usual = scenario_run(scenario_new(test_device, CORE, seed, large));
    REQUIRE_MATCHES(s.rig, take_snapshot(usual, EVERYTHING));
}
END_TEST

START_TEST(conversions_ignore_the_fp_mode_too) {
    rig *rigs[] = {rig_new(CORE), rig_new(CORE)};
    o8_options options = plain_adamw();
    options.codec = _i / COUNT(modes);
    for (int k = 0; k < 2; k++) {
        rig_add_flat(rigs[k], options, O8_F32);
        rig_run_noisy(rigs[k], &(rng){24}, 1e-17, 2);
        threaded_step step = {.rig = rigs[k], .mode = {FE_TONEAREST, false}};
        if (k) step.mode = modes[_i % COUNT(modes)];
        for (int i = 0; i < 2; i++)
            step.decoded[i] = array_new(test_device, O8_F32, FLAT_SIZE, 0).data;
        finish_step(start_step(&step));
        REQUIRE_TRUE(step.status == O8_OK && step.mode_kept);
    }
    REQUIRE_MATCHES(rigs[1], take_snapshot(rigs[0], STATE));
}
END_TEST

START_TEST(threads_step_separate_optimizers_at_once) {
    enum { THREADS = 3 };
    rig *rigs[THREADS + 1];
    for (int k = 0; k <= THREADS; k++) {
        rigs[k] = rig_new(k % LEVEL_COUNT);
        const slot *s = rig_add(rigs[k], o8_default_options(O8_LAMB), shaped(O8_BF16, 256, 300));
        array_randomize(s->grad, &(rng){20}, 1);
        rig_prepare(rigs[k]);
    }
    threaded_step steps[THREADS];
    pthread_t threads[THREADS];
    for (int k = 0; k < THREADS; k++) {
        steps[k] = (threaded_step){.rig = rigs[k], .mode = {FE_TONEAREST, false}};
        threads[k] = start_step(&steps[k]);
    }
    for (int k = 0; k < THREADS; k++) finish_step(threads[k]);
    rig_step(rigs[THREADS]);
    for (int k = 0; k < THREADS; k++)
        REQUIRE_MATCHES(rigs[k], take_snapshot(rigs[THREADS], WEIGHTS | STATE));
}
END_TEST

START_TEST(each_thread_has_its_own_last_error) {
    rig *r = rig_new(CORE);
    r->config.max_grad_norm = -1;
    threaded_step step = {.rig = r, .mode = {FE_TONEAREST, false}};
    o8_status status = o8_device_check((o8_device){.threads = -1}, NULL);
    finish_step(start_step(&step));
    REQUIRE_EQUAL(step.status, O8_INVALID_ARGUMENT);
    REQUIRE_REFUSED(status, "threads");
}
END_TEST

SUITE(devices) {
    add_test(suite, version_has_three_numbers, 1, QUICK);
    add_test(suite, the_best_instruction_set_is_chosen, 1, QUICK);
    add_test(suite, missing_cuda_is_explained_and_the_cpu_still_works, 1, QUICK);
    add_test(suite, the_callers_fp_mode_is_neither_used_nor_changed, 100, QUICK);
    add_test(suite, conversions_ignore_the_fp_mode_too, 2 * COUNT(modes), QUICK);
    add_test(suite, threads_step_separate_optimizers_at_once, 1, QUICK);
    add_test(suite, each_thread_has_its_own_last_error, 1, QUICK);
}
