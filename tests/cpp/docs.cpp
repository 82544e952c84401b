// The snippets of docs/cpp.md.
#include "docs.hpp"

#include <optim8/optim8.hpp>

#include <algorithm>
#include <cstdio>
#include <vector>

enum class __nv_bfloat16 : uint16_t {}; // NOLINT(bugprone-reserved-identifier): CUDA's name
#include "cpp/use_16_bit_weights.inc"
static_assert(optim8::DtypeOf<__nv_bfloat16>::value == O8_BF16);

static void compute_gradient(const std::vector<float> & /*weight*/, std::vector<float> &grad) {
    std::fill(grad.begin(), grad.end(), 1);
}

static double schedule(int step) { return 1e-3 / (step + 1); }

START_TEST(the_snippets_train_save_and_resume) {
    const int steps = 2;
#include "cpp/train.inc"
    ck_assert_float_eq_tol(weight[0], -1.5e-3, 1e-5);

    std::vector<float> bias(1024, 1), bias_grad(1024);
#include "cpp/give_some_tensors_other_options.inc"
    optimizer.step();
    ck_assert_uint_eq(optimizer.tensor_count(), 2);
    ck_assert_float_eq(bias[0], 1);

#include "cpp/save_and_resume.inc"
    const std::string path = "optimizer.safetensors";
    ck_assert_int_eq(std::remove(path.c_str()), 0);
#include "cpp/handle_errors.inc"
}
END_TEST

START_TEST(the_snippet_sets_options_by_name) {
#include "cpp/set_options_by_name.inc"
    ck_assert(beta2 == 0.95 && options.codec() == O8_CODEC_DYNAMIC);
    ck_assert_double_eq(o8_config(config).max_grad_norm, 1);
}
END_TEST

TCase *doc_tests() {
    TCase *tests = tcase_create("docs");
    tcase_add_test(tests, the_snippets_train_save_and_resume);
    tcase_add_test(tests, the_snippet_sets_options_by_name);
    return tests;
}
