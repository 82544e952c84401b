// Sound kernels, as nvcc compiles them.
#include "samples.hpp"
#include "selftest.hpp"

#include <algorithm>
#include <cfenv>
#include <fstream>
#include <iterator>
#include <numeric>
#include <random>

namespace {

void check_collectives(CUfunction kernel) {
    constexpr unsigned blocks = 3, threads = 64;
    const DeviceArray<Seen> device(blocks * threads);
    ASSERT_OK(run(kernel, blocks, threads, device.get()));
    const std::vector<Seen> all_seen = device.read();
    for (unsigned thread = 0; thread < all_seen.size(); thread++) {
        const Seen &seen = all_seen[thread];
        const unsigned lane = thread % 32, lowest = 100 + thread / 32 * 1000;
        ck_assert_uint_eq(seen.max, lowest + 31);
        ck_assert_uint_eq(seen.min, lowest);
        ck_assert_uint_eq(seen.sum, lowest * 32 + 31 * 16);
        ck_assert_uint_eq(seen.broadcast, offer(thread - lane));
        ck_assert_uint_eq(seen.up, offer(lane >= 3 ? thread - 3 : thread));
        ck_assert(seen.down == offer(lane < 28 ? thread + 4 : thread) + 0.5);
        ck_assert_uint_eq(seen.butterfly, offer(thread ^ 5));
        ck_assert_uint_eq(seen.in_eights, offer(thread / 8 * 8 + 2));
        ck_assert_uint_eq(seen.ballot, 0x49249249);
        ck_assert_uint_eq(seen.votes, 1 + 4);
        ck_assert_uint_eq(seen.of_half, offer(thread / 16 * 16 + 1));
    }
}

START_TEST(collectives_give_what_cuda_promises) { check_collectives(sample("use_collectives")); }
END_TEST

const char *const other_fatbins[] = {OTHER_FATBINS};

START_TEST(fatbins_load_however_they_are_compressed) {
    std::ifstream file(other_fatbins[_i], std::ios::binary);
    const std::string image(std::istreambuf_iterator<char>(file), {});
    check_collectives(kernel_in(image.data(), "use_collectives"));
}
END_TEST

START_TEST(a_shuffle_says_which_lanes_were_in_range_and_absent_ones_give_junk) {
    const DeviceArray<uint32_t> device(64);
    ASSERT_OK(run(kernel_of(".reg .b32 v, w; .reg .pred p; .reg .b64 at; mov.u32 v, %laneid;"
                            "mad.wide.u32 at, v, 8, out; setp.ge.u32 p, v, 16; @p ret;"
                            "shfl.sync.down.b32 w|p, v, 4, 0x181f, 0xffff; @!p mov.b32 w, 99;"
                            "shfl.sync.idx.b32 v, v, 20, 31, 0xffff; st.v2.u32 [at], {w, v};"),
                  1, 32, device.get()));
    const std::vector<uint32_t> seen = device.read();
    for (size_t lane = 0; lane < 16; lane++) {
        ck_assert_uint_eq(seen[2 * lane], lane % 8 < 4 ? lane + 4 : 99);
        ck_assert_uint_gt(seen[2 * lane + 1], 31);
    }
}
END_TEST

START_TEST(every_thread_runs_once_in_a_scrambled_order) {
    constexpr unsigned blocks = 16, threads = 40;
    const DeviceArray<unsigned long long> device(blocks * threads + 1);
    ASSERT_OK(run(sample("take_tickets"), blocks, threads, device.get()));
    const auto tickets = device.read();
    std::vector<unsigned long long> in_order(tickets.size());
    std::iota(in_order.begin(), in_order.end(), 0);
    ck_assert(std::is_permutation(tickets.begin(), tickets.end(), in_order.begin()));

    unsigned blocks_reversed = 0, warps_reversed = 0, lanes_reversed = 0;
    for (unsigned first = 0; first + threads < blocks * threads; first += threads) {
        blocks_reversed += tickets[first] > tickets[first + threads];
        warps_reversed += tickets[first] > tickets[first + 32];
        lanes_reversed += tickets[first] > tickets[first + 1];
    }
    for (const unsigned reversed : {blocks_reversed, warps_reversed, lanes_reversed})
        ck_assert(reversed > 0 && reversed < blocks - 1);
}
END_TEST

START_TEST(grids_and_blocks_have_three_dimensions) {
    std::vector<unsigned> expected(2 * 3 * 4 * 5 * 3 * 7);
    std::iota(expected.begin(), expected.end(), 0);
    const DeviceArray<unsigned> device(expected.size());
    CUdeviceptr address = device.get();
    void *arguments[] = {&address};
    ASSERT_OK(
        cuLaunchKernel(sample("number_threads"), 2, 3, 4, 5, 3, 7, 0, nullptr, arguments, nullptr));
    ck_assert(device.read() == expected);
}
END_TEST

START_TEST(calls_reach_local_shared_and_constant_memory) {
    const DeviceArray<int> device(64);
    ASSERT_OK(run(sample("call_functions"), 1, 64, device.get()));
    const std::vector<int> seen = device.read();
    for (int t = 0; t < 64; t++) {
        const int near[] = {2, -2 * t, 5, -2 * (3 * t + 3)};
        ck_assert_int_eq(seen[t], (63 - t) * (63 - t) + 10000 * near[t % 4] + 5000000);
    }
}
END_TEST

START_TEST(a_warp_barrier_orders_its_lanes) {
    const DeviceArray<unsigned> device(32);
    ASSERT_OK(run(sample("exchange_in_a_warp"), 1, 32, device.get()));
    const std::vector<unsigned> seen = device.read();
    for (unsigned lane = 0; lane < 32; lane++) ck_assert_uint_eq(seen[lane], (lane + 1) % 32);
}
END_TEST

START_TEST(nvccs_code_agrees_with_the_host_compilers) {
    constexpr size_t count = 4096;
    std::vector<uint64_t> inputs(2 * count), expected(count * mixture_results);
    std::generate(inputs.begin(), inputs.end(), std::mt19937_64(1));
    for (size_t i = 0; i < count; i++)
        mix(inputs[2 * i], inputs[2 * i + 1], &expected[i * mixture_results]);
    const DeviceArray<uint64_t> sent(inputs), results(expected.size());
    ASSERT_OK(run(sample("mix_all"), count / 128, 128, sent.get(), results.get()));
    const std::vector<uint64_t> seen = results.read();
    const size_t wrong =
        std::mismatch(seen.begin(), seen.end(), expected.begin()).first - seen.begin();
    ck_assert_msg(wrong == seen.size(), "result %zu of thread %zu", wrong % mixture_results,
                  wrong / mixture_results);
}
END_TEST

START_TEST(kernels_ignore_the_hosts_rounding_mode) {
    const DeviceArray<float> device(1);
    std::fesetround(FE_UPWARD);
    ASSERT_OK(run(sample("add_a_trifle"), 1, 1, device.get()));
    ck_assert_int_eq(std::fegetround(), FE_UPWARD);
    ck_assert(device.read()[0] == 1.0F);
}
END_TEST

// Each launch here takes a tenth of the stamps that there are.
START_TEST(races_are_still_told_apart_when_the_clock_starts_again) {
    const DeviceArray<char> buffer(101);
    CUfunction spin = kernel_of(".reg .b32 n; .reg .pred p; mov.u32 n, 0;"
                                "again: add.u32 n, n, 1; setp.lt.u32 p, n, 3400000;"
                                "vote.sync.any.pred p, p, 1; @p bra again; st.u8 [out], n;");
    for (int round = 0; round < 11; round++) ASSERT_OK(run(spin, 1, 1, buffer.get()));
    const Reports reports;
    ck_assert_int_eq(run(sample("write_by_lane"), 2, 32, buffer.get()), CUDA_ERROR_LAUNCH_FAILED);
    reports.expect("another block");
}
END_TEST

} // namespace

TCase *kernel_tests() {
    TCase *tests = tcase_create("kernels");
    tcase_add_test(tests, collectives_give_what_cuda_promises);
    tcase_add_loop_test(tests, fatbins_load_however_they_are_compressed, 0,
                        std::size(other_fatbins));
    tcase_add_test(tests, a_shuffle_says_which_lanes_were_in_range_and_absent_ones_give_junk);
    tcase_add_test(tests, every_thread_runs_once_in_a_scrambled_order);
    tcase_add_test(tests, grids_and_blocks_have_three_dimensions);
    tcase_add_test(tests, calls_reach_local_shared_and_constant_memory);
    tcase_add_test(tests, a_warp_barrier_orders_its_lanes);
    tcase_add_test(tests, nvccs_code_agrees_with_the_host_compilers);
    tcase_add_test(tests, kernels_ignore_the_hosts_rounding_mode);
    tcase_add_test(tests, races_are_still_told_apart_when_the_clock_starts_again);
    return tests;
}
