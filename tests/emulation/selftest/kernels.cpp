#include "selftest.hpp"

#include <algorithm>
#include <cfenv>
#include <numeric>

namespace {

struct Seen {
    uint32_t max, min, broadcast;
    double shifted;
};

// Over one warp these are 100 + 1000 * warp + (0 to 31), in a mixed order.
uint32_t offer(unsigned thread) { return 100 + thread / 32 * 1000 + (thread * 7 + 3) % 32; }

__global__ void use_collectives(Seen *seen) {
    const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
    const uint32_t value = offer(thread);
    seen[thread] = {o8_warp_max(value), o8_warp_min(value), o8_warp_broadcast(value),
                    o8_warp_shift_down(value + 0.5, 4)};
}

START_TEST(collectives_reach_the_lanes_that_cuda_promises_and_no_others) {
    constexpr unsigned blocks = 3, threads = 64;
    const DeviceArray<Seen> device(blocks * threads);
    run(use_collectives, blocks, threads, device.get());
    const std::vector<Seen> seen = device.read();
    for (unsigned thread = 0; thread < seen.size(); thread++) {
        const unsigned lane = thread % 32, lowest = 100 + thread / 32 * 1000;
        ck_assert((seen[thread].max == lowest + 31) == (lane == 0));
        ck_assert((seen[thread].min == lowest) == (lane == 0));
        ck_assert_uint_eq(seen[thread].broadcast, offer(thread - lane));
        ck_assert(seen[thread].shifted == offer(lane < 28 ? thread + 4 : thread) + 0.5);
    }
}
END_TEST

__global__ void take_tickets(unsigned long long *tickets) {
    unsigned long long *counter = tickets + gridDim.x * blockDim.x;
    tickets[blockIdx.x * blockDim.x + threadIdx.x] = atomicAdd(counter, 1);
}

START_TEST(every_thread_runs_once_in_a_scrambled_order) {
    constexpr unsigned blocks = 16, threads = 40;
    const DeviceArray<unsigned long long> device(blocks * threads + 1);
    run(take_tickets, blocks, threads, device.get());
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

template <size_t bytes> struct Padding { char unused[bytes]; };

template <size_t bytes> cudaError_t launch_with(unsigned blocks, unsigned threads) {
    return o8_launch<Padding<bytes>>([](Padding<bytes>) {}, blocks, threads, nullptr, {});
}

START_TEST(launches_beyond_cudas_limits_are_refused) {
    ck_assert_int_eq(launch_with<1>(0, 32), cudaErrorInvalidConfiguration);
    ck_assert_int_eq(launch_with<1>(1u << 31, 32), cudaErrorInvalidConfiguration);
    ck_assert_int_eq(launch_with<1>(1, 0), cudaErrorInvalidConfiguration);
    ck_assert_int_eq(launch_with<1>(1, 1025), cudaErrorInvalidConfiguration);
    ck_assert_int_eq(launch_with<32765>(1, 32), cudaErrorInvalidValue);
    ASSERT_OK(launch_with<32764>(1, 1024));
    ck_assert_uint_eq(o8_emulation_read_counters().launches, 1);
    ck_assert_int_eq(cudaGetLastError(), cudaErrorInvalidValue);
    ASSERT_OK(cudaGetLastError());
    ASSERT_OK(cudaDeviceSynchronize());
}
END_TEST

START_TEST(kernels_ignore_the_hosts_rounding_mode) {
    const DeviceArray<float> device(1);
    std::fesetround(FE_UPWARD);
    run<float *>([](float *sum) { *sum = (*sum + 1.0f) + 1e-20f; }, 1, 1, device.get());
    ck_assert_int_eq(std::fegetround(), FE_UPWARD);
    ck_assert(device.read()[0] == 1.0f);
}
END_TEST

START_TEST(memory_is_aligned_dirty_bounded_and_knows_its_device) {
    ASSERT_OK(cudaSetDevice(1));
    char *device = nullptr, host[4] = {};
    ASSERT_OK(cudaMalloc(&device, 3));
    ck_assert_uint_eq(reinterpret_cast<uintptr_t>(device) % 256, 0);
    ASSERT_OK(cudaMemcpy(host, device, 3, cudaMemcpyDefault));
    ck_assert(host[0] && host[1] && host[2]);

    ck_assert_int_eq(cudaMemcpy(host, device, 4, cudaMemcpyDefault), cudaErrorInvalidValue);
    ck_assert_int_eq(cudaMemcpy(host, device, 3, cudaMemcpyHostToDevice), cudaErrorInvalidValue);
    ck_assert_int_eq(cudaMemset(device + 1, 0, 3), cudaErrorInvalidValue);
    ck_assert_int_eq(cudaMemset(host, 0, 3), cudaErrorInvalidValue);
    ck_assert_int_eq(cudaFree(device + 1), cudaErrorInvalidValue);

    cudaPointerAttributes attributes{};
    ASSERT_OK(cudaPointerGetAttributes(&attributes, device + 2));
    ck_assert(attributes.type == cudaMemoryTypeDevice && attributes.device == 1);
    ASSERT_OK(cudaPointerGetAttributes(&attributes, device + 3));
    ck_assert_int_eq(attributes.type, cudaMemoryTypeUnregistered);
    ASSERT_OK(cudaFree(device));
    ck_assert_uint_eq(o8_emulation_read_counters().allocations, 1);
}
END_TEST

} // namespace

TCase *kernel_tests() {
    TCase *tests = tcase_create("kernels");
    tcase_add_test(tests, collectives_reach_the_lanes_that_cuda_promises_and_no_others);
    tcase_add_test(tests, every_thread_runs_once_in_a_scrambled_order);
    tcase_add_test(tests, launches_beyond_cudas_limits_are_refused);
    tcase_add_test(tests, kernels_ignore_the_hosts_rounding_mode);
    tcase_add_test(tests, memory_is_aligned_dirty_bounded_and_knows_its_device);
    return tests;
}
