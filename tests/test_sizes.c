/* Awkward sizes, unaligned views, and very large or very many tensors. */
#include "support/snapshot.h"

#include <stdlib.h>

static const int sizes[] = {0, 1, 255, 257, 4095, 4096, 4097};

static rig *run_view(api_level level, int size, int bits, int weight_offset, int grad_offset) {
    rig *r = rig_new(level);
    r->weight_offset = weight_offset;
    r->grad_offset = grad_offset;
    o8_options options = plain_adamw();
    options.state_bits = bits;
    rng noise = {7};
    slot_randomize(rig_add(r, options, shaped(O8_BF16, 1, size)), &noise, 1);
    rig_run_noisy(r, &noise, 1, 3);
    return r;
}

START_TEST(views_get_the_bits_of_an_aligned_copy) {
    static const int offsets[][2] = {{1, 3}, {3, 7}, {7, 1}, {0, 1}, {1, 0}};
    int size = sizes[_i / 2], bits = _i % 2 ? 8 : 0;
    describe_case("%d elements, state_bits %d", size, bits);
    const rig *aligned = run_view(CORE, size, bits, 0, 0);
    REQUIRE_EQUAL(aligned->slots[0]->state.bits, bits == 8 || size >= 4096 ? 8 : 32);
    const snapshot *expected = take_snapshot(aligned, WEIGHTS | STATE | GRADS);
    for (int k = 0; k < COUNT(offsets); k++)
        REQUIRE_MATCHES(run_view(k % LEVEL_COUNT, size, bits, offsets[k][0], offsets[k][1]),
                        expected);
}
END_TEST

static rig *run_whole_chunks(o8_device device, int path) {
    static const o8_dtype pairs[][2] = {{O8_F32, O8_F32},
                                        {O8_BF16, O8_BF16},
                                        {O8_BF16, O8_F32},
                                        {O8_F16, O8_F16},
                                        {O8_F16, O8_F32}};
    rig *r = rig_on(device, CORE);
    o8_options options = variant_options(path);
    options.state_bits = 8;
    rng noise = {8};
    for (int k = 0; k < COUNT(pairs); k++) {
        o8_tensor tensor = shaped(pairs[k][0], 3, 320);
        tensor.grad_dtype = pairs[k][1];
        slot_randomize(rig_add(r, options, tensor), &noise, 1e-3); /* into fp16's subnormals */
    }
    rig_run_noisy(r, &noise, 1, 3);
    return r;
}

/* Aligned rows of whole chunks have kernels of their own, which portable C does without. */
START_TEST(regular_kernels_get_the_bits_of_the_general_ones) {
    const o8_device portable = {.isa = O8_ISA_PORTABLE};
    const snapshot *expected = take_snapshot(run_whole_chunks(portable, _i), EVERYTHING);
    REQUIRE_MATCHES(run_whole_chunks(rig_new(CORE)->config.device, _i), expected);
    const o8_device avx2 = {.isa = O8_ISA_AVX2};
    if (o8_device_check(avx2, NULL) == O8_OK) REQUIRE_MATCHES(run_whole_chunks(avx2, _i), expected);
}
END_TEST

START_TEST(every_element_takes_one_step) {
    rig *r = rig_new(_i);
    o8_options options = plain_adamw();
    options.state_bits = 8;
    for (int k = 0; k < 2 * COUNT(sizes); k++)
        rig_add(r, options, shaped(O8_F32, k % 2 ? 3 : 1, sizes[k / 2]));
    rig_run(r, 1, 1);
    for (size_t k = 0; k < r->count; k++) REQUIRE_ALL_NEAR(r->slots[k]->weight, -1e-3, 1e-6);
}
END_TEST

START_TEST(nothing_to_step_is_no_error) {
    rig *r = rig_new(CORE);
    r->config.max_grad_norm = 1;
    rig_step(r);
    slot *empty = rig_add(r, plain_adamw(), shaped(O8_F32, 0, 512));
    empty->tensor.weight = empty->tensor.grad = NULL;
    rig_step(r);
    REQUIRE_EQUAL(rig_step_state(r).grad_norm, 0);
    REQUIRE_EQUAL(rig_step_state(r).skipped_steps, 0);
}
END_TEST

static rig *run_mixed_tensors(int first, int count) {
    rig *r = rig_new(CORE);
    for (int k = first; k < first + count; k++) {
        o8_options options = variant_options(k % variant_count);
        options.min_8bit_size = 200;
        options.lr *= 1 + k;
        if (k % 5 == 0) options.percentile_clipping = 10;
        o8_tensor tensor = shaped(k % 3, 1, k * 37 % 600);
        tensor.id = (uint64_t)k + 1;
        const slot *s = rig_add(r, options, tensor);
        slot_randomize(s, &(rng){tensor.id}, 1);
        array_randomize(s->grad, &(rng){~tensor.id}, 1);
    }
    for (int step = 0; step < 2; step++) rig_step(r);
    return r;
}

/* More tensors and kinds of tensor than one launch can hold. */
START_TEST(one_call_equals_a_call_for_each_tensor) {
    const rig *together = run_mixed_tensors(0, MAX_SLOTS);
    for (int k = 0; k < MAX_SLOTS; k++) {
        describe_case("tensor %d", k);
        REQUIRE_TRUE(
            same_bits(run_mixed_tensors(k, 1)->slots[0]->weight, together->slots[k]->weight));
    }
}
END_TEST

START_TEST(indices_pass_two_to_the_31) {
    const int64_t middle = INT64_C(1) << 31, size = middle + 257;
    rig *r = rig_new(CORE);
    r->config.max_grad_norm = 1e6;
    const slot *s = rig_add(r, plain_adamw(), shaped(O8_BF16, 1, size));
    rig_run(r, 1, 1);
    REQUIRE_ALL_NEAR(array_slice(s->weight, 0, 1024), -1e-3, 0x1p-7);
    REQUIRE_ALL_NEAR(array_slice(s->weight, middle - 1024, 1024 + 257), -1e-3, 0x1p-7);
    REQUIRE_NEAR(rig_step_state(r).grad_norm, sqrt((double)size), 1e-9);
}
END_TEST

SUITE(sizes) {
    add_test(suite, views_get_the_bits_of_an_aligned_copy, 2 * COUNT(sizes), QUICK);
    add_test(suite, regular_kernels_get_the_bits_of_the_general_ones, path_count(), QUICK);
    add_test(suite, every_element_takes_one_step, LEVEL_COUNT, QUICK);
    add_test(suite, nothing_to_step_is_no_error, 1, QUICK);
    add_test(suite, one_call_equals_a_call_for_each_tensor, 1, QUICK);
    if (getenv("O8_TEST_HUGE")) add_test(suite, indices_pass_two_to_the_31, 1, SLOW);
}
