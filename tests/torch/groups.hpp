// Parameter groups, schedulers, and which parameters a step touches.
#pragma once

#include "support.hpp"

START_TEST(torchs_groups_and_schedulers_work_unchanged) {
    const Tensors a = model(at::kDouble), b = copies(a);
    const auto run = []<class AdamW>(const Tensors &w) {
        AdamW optimizer({group({w[0]}, theirs::AdamWOptions(3e-3).weight_decay(0)),
                         theirs::OptimizerParamGroup({w[1]})},
                        theirs::AdamWOptions(2e-3).weight_decay(0.3).eps(1e-2));
        theirs::StepLR scheduler(optimizer, 2, 0.5);
        for (int step = 0; step < 10; step++) {
            auto &groups = optimizer.param_groups();
            if (step == 3) optimizer.add_param_group(group({w[2]}, theirs::AdamWOptions().eps(1)));
            if (step == 5) static_cast<theirs::AdamWOptions &>(groups[0].options()).lr() *= 3;
            if (step == 7) groups[1].set_options(std::make_unique<theirs::AdamWOptions>(0.01));
            train(optimizer, step, step + 1);
            scheduler.step();
        }
    };
    run.operator()<ours::AdamW>(a);
    run.operator()<theirs::AdamW>(b);
    ck_assert_double_lt(distance(a, b), 1e-12);
}
END_TEST

START_TEST(a_group_inherits_only_what_it_does_not_set) {
    const Tensors w = {zeros(), zeros(), zeros()};
    ours::Lion optimizer({group({w[0]}, ours::LionOptions().weight_decay(0).state_bits(0)),
                          theirs::OptimizerParamGroup({w[1]})},
                         ours::LionOptions(0.5).weight_decay(0.1).state_bits(32));
    optimizer.add_param_group(group({w[2]}, ours::LionOptions(0.25).maximize(true)));
    theirs::StepLR scheduler(optimizer, 1, 0.5);
    scheduler.step();
    scheduler.step();
    push(optimizer, w, 1, 2);
    ck_assert_double_eq(average(w[0]), -0.5);
    ck_assert_double_eq_tol(average(w[1]), -0.25 * 0.975 - 0.25, 1e-6);
    ck_assert_double_eq_tol(average(w[2]), 0.125 * 0.9875 + 0.125, 1e-6);
    ck_assert_int_eq(optimizer.state_of(w[0])->bits(), 8);
    ck_assert_int_eq(optimizer.state_of(w[2])->bits(), 32);
}
END_TEST

START_TEST(an_option_that_is_set_by_name_is_not_inherited) {
    const float rate = 1;
    const auto own = ours::AdamWOptions().set("maximize", false).lr_pointer(nullptr);
    const auto defaults =
        ours::AdamWOptions().maximize(true).set("codec", "dynamic").lr_pointer(&rate);
    ours::AdamW optimizer({group({zeros()}, own), theirs::OptimizerParamGroup({zeros()})},
                          defaults);
    ck_assert(!optimizer.options(0).maximize() && !optimizer.options(0).lr_pointer());
    ck_assert_int_eq(optimizer.options(0).codec(), O8_CODEC_DYNAMIC);
    ck_assert_ptr_eq(optimizer.options(1).lr_pointer(), &rate);
    optimizer.options().set("beta2", 0.5);
    const auto &seen = static_cast<theirs::AdamWOptions &>(optimizer.param_groups()[0].options());
    ck_assert_double_eq(std::get<1>(seen.betas()), 0.5);
}
END_TEST

START_TEST(the_groups_may_be_edited_between_steps) {
    const Tensors w = {zeros(), zeros(), zeros()};
    ours::SGD optimizer({group({w[0]}, ours::SGDOptions(1)), group({w[1]}, ours::SGDOptions(10))});
    auto &groups = optimizer.param_groups();
    push(optimizer, w, 1);
    groups[0].params().push_back(w[1]); // the same tensors in the same order
    groups[1].params().clear();
    push(optimizer, w, 1);
    groups[0].params()[1] = w[2];
    push(optimizer, w, 1);
    ck_assert(average(w[0]) == -3 && average(w[1]) == -11 && average(w[2]) == -1);
    w[2].set_data(w[0].detach());
    push(optimizer, w, 1);
    ck_assert_double_eq(average(w[0]), -5);
    w[2].set_data(at::zeros_like(w[0]));
    push(optimizer, w, 1);
    ck_assert(average(w[0]) == -6 && average(w[2]) == -1);
}
END_TEST

START_TEST(a_tensor_without_a_gradient_learns_of_new_options_later) {
    const Tensors w = {zeros(), zeros()};
    ours::Adam optimizer(w);
    push(optimizer, w, 1);
    optimizer.zero_grad();
    optimizer.options().state_bits(32);
    push(optimizer, {w[0]}, 1, 2);
    optimizer.options().lr(0.1);
    push(optimizer, w, 1);
    ck_assert_int_eq(optimizer.state_of(w[1])->bits(), 32);
    ck_assert_double_eq_tol(average(w[1]), -0.101, 1e-4);
}
END_TEST

START_TEST(adding_a_group_through_the_base_class_warns) {
    Listener listener;
    const Tensors w = {zeros(), zeros()};
    ours::AdamW optimizer({w[0]});
    push(optimizer, {w[0]}, 1);
    ck_assert(listener.heard.empty());
    static_cast<theirs::Optimizer &>(optimizer).add_param_group(
        group({w[1]}, theirs::AdamWOptions(0.5)));
    push(optimizer, w, 1);
    ck_assert_double_eq_tol(average(w[1]), -0.5, 1e-6);
    ck_assert_ptr_nonnull(std::strstr(listener.heard.at(0).c_str(), "not virtual"));
}
END_TEST

START_TEST(parameters_without_a_gradient_are_left_alone) {
    const Tensor always = zeros(), frozen = noise({4096}).requires_grad_(false), late = zeros();
    const Tensors before = copies({frozen});
    const int64_t version = frozen._version();
    ours::AdamW optimizer({always, frozen, late}, ours::AdamWOptions().weight_decay(0.1));
    optimizer.step();
    load(optimizer, saved(optimizer));
    push(optimizer, {always}, 1, 10);
    load(optimizer, saved(optimizer));
    push(optimizer, {always, late}, 1);
    ASSERT_SAME({frozen}, before);
    ck_assert_ptr_null(optimizer.state_of(frozen));
    ck_assert_int_eq(frozen._version(), version);
    ck_assert_double_eq_tol(average(late), -1e-3, 1e-8);
    ck_assert_int_eq(optimizer.state_of(always)->step(), 11);
}
END_TEST

START_TEST(a_tied_weight_gets_one_step) {
    torch::nn::Module module;
    const Tensor weight = module.register_parameter("embedding", zeros());
    module.register_parameter("head", weight);
    ours::AdamW optimizer(module.parameters());
    push(optimizer, {weight}, 1);
    load(optimizer, saved(optimizer));
    optimizer.step();
    ck_assert_double_eq_tol(average(weight), -2e-3, 1e-5);

    ours::AdamW other({weight});
    ASSERT_REFUSED("only one group", other.add_param_group(Tensors{weight}));
    ck_assert_uint_eq(other.param_groups().size(), 1);
    other.param_groups().emplace_back(Tensors{weight});
    ASSERT_REFUSED("parameter 0 of group 1 is also in group 0", other.step());
}
END_TEST

START_TEST(tensors_that_share_all_their_memory_get_one_step) {
    const Tensor first = zeros(), second = leaf(first);
    ours::SGD optimizer({first, second}, ours::SGDOptions(1).weight_decay(0.5),
                        optim8::Config().zero_grad(true));
    push(optimizer, {second}, 1);
    ck_assert_double_eq(average(first), -1);
    first.mutable_grad() = at::full_like(first, 2);
    push(optimizer, {second}, 1);
    ck_assert_double_eq(average(first), -0.5 - 3);
    ck_assert_double_eq(average(first.grad() + second.grad()), 0);
    load(optimizer, saved(optimizer));
    first.mutable_grad() = second.mutable_grad() = at::ones_like(first);
    optimizer.step();
    ck_assert_double_eq(average(second), -1.75 - 1);
}
END_TEST

// Reading the other groups is what would make it quadratic, and this one cannot be read.
START_TEST(a_group_is_added_or_changed_without_reading_the_others) {
    ours::AdamW optimizer({zeros()});
    optimizer.param_groups()[0].set_options(std::make_unique<theirs::SGDOptions>(1));
    optimizer.add_param_group(Tensors{zeros()});
    optimizer.options(1).lr(0.5);
    ck_assert_double_eq(optimizer.param_groups()[1].options().get_lr(), 0.5);
    ASSERT_REFUSED("another rule", optimizer.step());
}
END_TEST

START_TEST(a_shrunk_storage_is_refused) {
    const Tensor good = zeros(), weight = zeros();
    ours::AdamW optimizer({good, weight});
    push(optimizer, {good, weight}, 1);
    const Tensors before = copies({good});
    const Tensors shrunk = {weight, weight.grad(), optimizer.state_of(weight)->values[1]};
    shrunk[_i].storage().set_nbytes(shrunk[_i].nbytes() - 1);
    const char *const complaints[] = {"parameter 1 of group 0 has a weight whose storage",
                                      "gradient whose storage", "state whose storage"};
    ASSERT_REFUSED(complaints[_i], optimizer.step());
    if (_i == 2) ASSERT_REFUSED(complaints[_i], saved(optimizer));
    ASSERT_SAME({good}, before);
}
END_TEST

START_TEST(a_run_that_has_stopped_learning_says_so_at_growing_intervals) {
    const Tensor weight = zeros();
    ours::AdamW optimizer({weight}, {}, optim8::Config().skip_nonfinite(_i));
    Listener listener;
    const auto warnings_in = [&](int steps, double grad) {
        listener.heard.clear();
        for (int step = 0; step < steps; step++) {
            push(optimizer, {weight}, grad);
            optimizer.step_state(); // so that a GPU keeps up
        }
        return listener.heard.size();
    };
    ck_assert_uint_eq(warnings_in(50, 1), 0);
    // Skips are told of at 32, 128 and 512, and weights that are left out at 1, 5, 21, 85 and 341.
    ck_assert_uint_eq(warnings_in(18, NAN), _i ? 0 : 2);
    ck_assert_uint_eq(warnings_in(182, NAN), 2);
    ck_assert_uint_eq(warnings_in(400, NAN), 1);
    ck_assert_uint_eq(warnings_in(50, 1), 0);
    load(optimizer, saved(optimizer));
    ck_assert_uint_eq(warnings_in(50, 1), 0);
}
END_TEST

START_TEST(autograd_notices_a_step) {
    for (const Tensor &weight : {zeros(), leaf(zeros().slice(0, 0, 4096, 2))}) {
        ours::SGD optimizer({weight}, 0.1);
        const Tensor loss = weight.square().sum();
        push(optimizer, {weight}, 1);
        ASSERT_REFUSED("modified by an inplace operation", loss.backward());
    }
}
END_TEST

START_TEST(dtypes_mix_and_may_change) {
    Tensors w;
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf, at::kDouble})
        w.push_back(zeros({4096}, dtype));
    ours::Adam optimizer(w);
    push(optimizer, w, 1, 10);
    // As Module::to() does it: the same tensor, with other memory.
    for (size_t i = 0; i < w.size(); i++) w[i].set_data(w[i].detach().to(w[(i + 1) % 3].dtype()));
    push(optimizer, w, 1, 10);
    for (const Tensor &weight : w) {
        ck_assert_double_eq_tol(average(weight), -0.02, 2e-4);
        ck_assert_int_eq(optimizer.state_of(weight)->step(), 20);
        ck_assert_int_eq(optimizer.state_of(weight)->bits(), 8);
    }
}
END_TEST

START_TEST(what_cannot_be_stepped_is_refused_first) {
    const Tensor good = zeros(), weight = zeros({8, 8});
    ours::AdamW optimizer({good, weight});
    good.mutable_grad() = at::ones_like(good);
    weight.mutable_grad() = at::ones_like(weight).to_sparse();
    ASSERT_REFUSED("parameter 1 of group 0 has a sparse", optimizer.step());
    weight.mutable_grad() = at::ones_like(good);
    ASSERT_REFUSED("its gradient has shape [4096]", optimizer.step());
    weight.mutable_grad() = at::ones_like(weight, at::kComplexFloat);
    ASSERT_REFUSED("ComplexFloat", optimizer.step());
    weight.mutable_grad() = at::ones_like(weight, at::kDouble);
    ASSERT_REFUSED("parameter 1 of group 0", optimizer.step());
    weight.mutable_grad() = at::ones_like(weight, at::device(at::kMeta));
    ASSERT_REFUSED("on meta", optimizer.step());
    ck_assert_double_eq(average(good), 0);
}
END_TEST

inline TCase *group_tests() {
    TCase *tests = tcase_create("groups");
    tcase_add_test(tests, torchs_groups_and_schedulers_work_unchanged);
    tcase_add_test(tests, a_group_inherits_only_what_it_does_not_set);
    tcase_add_test(tests, an_option_that_is_set_by_name_is_not_inherited);
    tcase_add_test(tests, the_groups_may_be_edited_between_steps);
    tcase_add_test(tests, a_tensor_without_a_gradient_learns_of_new_options_later);
    tcase_add_test(tests, adding_a_group_through_the_base_class_warns);
    tcase_add_test(tests, parameters_without_a_gradient_are_left_alone);
    tcase_add_test(tests, a_tied_weight_gets_one_step);
    tcase_add_test(tests, tensors_that_share_all_their_memory_get_one_step);
    tcase_add_test(tests, a_group_is_added_or_changed_without_reading_the_others);
    tcase_add_loop_test(tests, a_shrunk_storage_is_refused, 0, 3);
    tcase_add_loop_test(tests, a_run_that_has_stopped_learning_says_so_at_growing_intervals, 0, 2);
    tcase_add_test(tests, autograd_notices_a_step);
    tcase_add_test(tests, dtypes_mix_and_may_change);
    tcase_add_test(tests, what_cannot_be_stepped_is_refused_first);
    return tests;
}
