// Threads on the CPU; streams and mixed devices on CUDA.
#pragma once

#include "support.hpp"

#include <c10/core/StreamGuard.h>

#include <filesystem>
#include <fstream>

// OpenMP keeps a team's threads, so their number shows how many a step used.
START_TEST(a_step_uses_torchs_number_of_threads) {
    const auto thread_count = [] {
        return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
    };
    torch::set_num_threads(1);
    const Tensor weight = zeros({1 << 20});
    ours::AdamW optimizer({weight});
    const auto at_first = thread_count();
    push(optimizer, {weight}, 1);
    ck_assert_int_eq(thread_count(), at_first);
    torch::set_num_threads(5);
    const auto before = thread_count();
    optimizer.step();
    ck_assert_int_eq(thread_count(), before + 4);
    weight.detach().mul_(2); // and LibTorch takes over the same ones
    ck_assert_int_eq(thread_count(), before + 4);
}
END_TEST

START_TEST(there_is_one_openmp_runtime) {
    std::ifstream maps("/proc/self/maps");
    std::set<std::string> runtimes;
    for (std::string line; std::getline(maps, line);)
        for (const char *name : {"/libgomp", "/libomp", "/libiomp"})
            if (line.find(name) != std::string::npos) runtimes.insert(line.substr(line.find('/')));
    ck_assert_uint_eq(runtimes.size(), 1);
}
END_TEST

START_TEST(a_step_follows_slow_work_on_the_current_stream) {
    const c10::impl::VirtualGuardImpl cuda(at::kCUDA);
    const at::Device last(at::kCUDA, c10::DeviceIndex(cuda.deviceCount() - 1));
    const Tensor weight = leaf(at::zeros({4096}, last));
    Tensor slow = at::eye(8192, last);
    ours::Adam optimizer({weight});
    push(optimizer, {weight}, 0); // allocates the state, and loads the kernels
    cuda.synchronizeDevice(last.index());

    const c10::Stream stream = cuda.getNewStream(last);
    const c10::StreamGuard on_stream(stream);
    const c10::DeviceGuard elsewhere(at::Device(at::kCUDA, 0));
    for (int i = 0; i < 50; i++) slow = slow.mm(slow);
    weight.grad().copy_(slow.diagonal().narrow(0, 0, 4096));
    optimizer.step();
    ck_assert(!stream.query());
    ck_assert_int_eq(cuda.getDevice().index(), 0);
    stream.synchronize();
    ck_assert_double_lt(average(weight), -7e-4);
}
END_TEST

START_TEST(devices_mix_and_state_follows_its_parameter) {
    const Tensors a = model(), b = copies(a);
    b[0].set_data(b[0].cpu());
    ours::AdamW on_one(a), on_two(b), resumed(b);
    train(on_one, 0, 9);
    train(on_two, 0, 3);
    b[1].set_data(b[1].cpu());
    train(on_two, 3, 6);
    b[0].set_data(b[0].cuda());
    load(resumed, saved(on_two));
    ck_assert(resumed.state_of(b[0])->values[0].is_cuda());
    train(resumed, 6, 9);
    ASSERT_SAME(a, b);
    resumed.set_config(optim8::Config().max_grad_norm(1));
    ASSERT_REFUSED("on one device", resumed.step());
}
END_TEST

inline TCase *cpu_tests() {
    TCase *tests = tcase_create("cpu");
    tcase_add_test(tests, a_step_uses_torchs_number_of_threads);
    tcase_add_test(tests, there_is_one_openmp_runtime);
    return tests;
}

inline TCase *cuda_tests() {
    TCase *tests = tcase_create("cuda");
    tcase_add_test(tests, a_step_follows_slow_work_on_the_current_stream);
    tcase_add_test(tests, devices_mix_and_state_follows_its_parameter);
    return tests;
}
