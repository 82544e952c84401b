// Sizes, offsets, strides and overlaps.
#pragma once

#include "support.hpp"

START_TEST(views_at_any_offset_get_the_bits_of_a_copy) {
    for (const int64_t size : {0, 1, 255, 257, 4095, 4096, 4097}) {
        const Tensor memory = noise({size + 16}, at::kBFloat16).detach(), expected = memory.clone();
        const Tensor grad = noise({size + 16}, at::kBFloat16).detach().narrow(0, 7 - _i, size);
        const Tensor view = leaf(memory.narrow(0, _i, size)), copy = leaf(view.clone());
        view.mutable_grad() = grad;
        copy.mutable_grad() = grad.clone();
        ours::AdamW of_view({view}, 0.1), of_copy({copy}, 0.1);
        for (int step = 0; step < 3; step++) {
            of_view.step();
            load(of_view, saved(of_view));
            of_copy.step();
        }
        expected.narrow(0, _i, size).copy_(copy.detach());
        ASSERT_SAME({memory}, {expected});
        ck_assert_int_eq(of_view.state_of(view)->bits(), size >= 4096 ? 8 : 32);
    }
}
END_TEST

inline Tensor in_layout(const Tensor &values, int layout) {
    const Tensor plain = values.detach();
    if (layout == 0) return leaf(plain.contiguous(at::MemoryFormat::ChannelsLast));
    if (layout == 1) return leaf(plain.transpose(0, 3).contiguous().transpose(0, 3));
    return leaf(at::stack({plain, plain}, -1).select(-1, 0)); // with gaps
}

// The gradients are contiguous throughout. With 32-bit state, order changes no bit.
START_TEST(each_element_keeps_its_state_across_layouts) {
    const auto options = ours::AdamWOptions().state_bits(32).rounding(O8_ROUND_RESIDUAL16);
    const Tensor plain = noise({8, 20, 5, 6}, at::kBFloat16), odd = in_layout(plain, _i);
    const std::vector<int64_t> strides = odd.strides().vec();
    const void *address = odd.data_ptr();
    ours::AdamW of_plain({plain}, options), of_odd({odd}, options);
    train(of_plain, 0, 5);
    train(of_odd, 0, 5);
    ASSERT_SAME({odd}, {plain});
    ck_assert(odd.strides() == at::IntArrayRef(strides) && odd.data_ptr() == address);

    const Tensor resumed = leaf(odd.detach().contiguous().clone());
    ours::AdamW of_resumed({resumed});
    load(of_resumed, saved(of_odd));
    odd.set_data(odd.detach().contiguous());
    for (ours::AdamW *optimizer : {&of_plain, &of_odd, &of_resumed}) train(*optimizer, 5, 10);
    ASSERT_SAME({resumed}, {plain});
    ASSERT_SAME({odd}, {plain});
}
END_TEST

START_TEST(codes_loaded_for_another_layout_stay_with_their_elements) {
    const Tensor plain = noise({8, 20, 5, 6}), odd = in_layout(plain, _i);
    ours::AdamW of_plain({plain}), of_odd({odd});
    const Tensor grad = at::randn(plain.sizes()).to(device);
    odd.mutable_grad() = grad;
    of_odd.step();
    load(of_plain, saved(of_odd));
    ck_assert_int_eq(of_plain.state_of(plain)->bits(), 8);
    const Tensor found = of_plain.state_of(plain)->moments()["exp_avg"];
    ck_assert_double_lt(average((found - 0.1 * grad).abs() / (0.1 * grad).abs()), 0.03);
}
END_TEST

START_TEST(only_gaps_force_a_copy) {
    const Tensor plain = noise({8, 20, 1, 6});
    const Tensor weight = in_layout(plain, _i);
    const auto layout = ours::detail::Layout::of(weight);
    ck_assert(layout.dense(weight).is_same(weight) == (_i != 2));
    ck_assert(layout.holds(at::ones_like(weight)));
}
END_TEST

START_TEST(lazy_gradients_are_read_as_their_values) {
    const Tensors w = {zeros(), zeros()};
    ours::SGD optimizer(w, 1, optim8::Config().zero_grad(true));
    w[0].mutable_grad() = at::ones({1}, device).expand({4096});
    w[1].mutable_grad() = at::_neg_view(at::ones({4096}, device));
    optimizer.step();
    ck_assert_double_eq(average(w[0]), -1);
    ck_assert_double_eq(average(w[1]), 1);
    ck_assert_double_eq(average(w[0].grad().abs() + w[1].grad().abs()), 0);
}
END_TEST

START_TEST(overlapping_weights_are_refused_before_any_write) {
    const Tensor memory = zeros({8, 10}).detach();
    const auto step = [](const Tensor &a, const Tensor &b) {
        const Tensors w = {leaf(a), leaf(b)};
        ours::SGD optimizer(w, 1);
        push(optimizer, w, 1);
    };
    ASSERT_REFUSED("parameter 1 of group 0", step(memory, memory.t()));
    ASSERT_REFUSED("overlaps", step(memory.narrow(0, 0, 5), memory.narrow(0, 4, 4)));
    ASSERT_REFUSED("overlaps", step(memory.narrow(1, 0, 6), memory.narrow(1, 5, 5)));
    ASSERT_REFUSED("overlaps", step(memory[7], memory.narrow(1, 9, 1)));
    ASSERT_REFUSED("overlaps itself", step(memory[0].expand({2, 10}), memory[1]));
    ASSERT_REFUSED("overlaps itself", step(memory[0].unfold(0, 4, 2), memory[1]));
    ck_assert_double_eq(average(memory), 0);
    step(memory.slice(1, 0, 10, 2), memory.slice(1, 1, 10, 2));
    ASSERT_SAME({memory}, {at::full_like(memory, -1)});
}
END_TEST

START_TEST(views_that_passed_are_checked_again_when_they_change) {
    const Tensor memory = zeros({8, 10}).detach();
    const Tensors w = {leaf(memory.narrow(1, 0, 5)), leaf(memory.narrow(1, 5, 5))};
    ours::SGD optimizer(w, 1);
    push(optimizer, w, 1, 2);
    w[1].set_data(memory.narrow(1, 4, 5));
    for (int attempt = 0; attempt < 2; attempt++) ASSERT_REFUSED("overlaps", optimizer.step());
    ASSERT_SAME({memory}, {at::full_like(memory, -2)});
}
END_TEST

START_TEST(many_tensors_with_new_gradients_each_step) {
    Tensors w;
    for (int i = 0; i < 448; i++) w.push_back(i % 2 ? zeros({16, 4096}) : zeros({4096, 16}));
    ours::Adam optimizer(w);
    for (int step = 0; step < 3; step++) {
        optimizer.zero_grad();
        push(optimizer, w, 1);
    }
    for (const Tensor &weight : w) ck_assert_double_eq_tol(average(weight), -3e-3, 3e-5);
    ck_assert_double_lt(optimizer.state_bytes() / (448.0 * 65536), 2.04);
}
END_TEST

START_TEST(a_tensor_of_over_2_to_the_31_elements) {
    const int64_t middle = int64_t(1) << 31;
    const Tensor weight = zeros({middle + 257}, at::kBFloat16);
    ours::Adam optimizer({weight});
    push(optimizer, {weight}, 1);
    for (const int64_t first : {int64_t(0), middle - 257, middle})
        ck_assert_double_eq_tol(average(weight.detach().narrow(0, first, 257)), -1e-3, 1e-5);
}
END_TEST

inline TCase *layout_tests() {
    TCase *tests = tcase_create("layouts");
    tcase_add_loop_test(tests, views_at_any_offset_get_the_bits_of_a_copy, 0, 8);
    tcase_add_loop_test(tests, each_element_keeps_its_state_across_layouts, 0, 3);
    tcase_add_loop_test(tests, codes_loaded_for_another_layout_stay_with_their_elements, 0, 3);
    tcase_add_loop_test(tests, only_gaps_force_a_copy, 0, 3);
    tcase_add_test(tests, lazy_gradients_are_read_as_their_values);
    tcase_add_test(tests, overlapping_weights_are_refused_before_any_write);
    tcase_add_test(tests, views_that_passed_are_checked_again_when_they_change);
    tcase_add_test(tests, many_tensors_with_new_gradients_each_step);
    if (std::getenv("O8_TEST_HUGE")) tcase_add_test(tests, a_tensor_of_over_2_to_the_31_elements);
    return tests;
}
