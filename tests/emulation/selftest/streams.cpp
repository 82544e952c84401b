#include "selftest.hpp"

#include <thread>

namespace {

// A number on the device to which kernels append digits, so it spells the order that they ran in.
class Trace {
  public:
    cudaError_t append(unsigned digit, cudaStream_t stream) const {
        return o8_launch(kernel, 1, 32, stream, Argument{number_.get(), digit});
    }
    unsigned *get() const { return number_.get(); }
    unsigned read() const { return number_.read()[0]; }

  private:
    struct Argument {
        unsigned *number, digit;
    };
    static __global__ void kernel(Argument argument) {
        const unsigned number = o8_warp_broadcast(*argument.number);
        if (threadIdx.x == 31) *argument.number = number * 10 + argument.digit;
    }
    DeviceArray<unsigned> number_{1};
};

cudaStream_t make_stream(unsigned flags) {
    cudaStream_t stream = nullptr;
    ASSERT_OK(cudaStreamCreateWithFlags(&stream, flags));
    return stream;
}

START_TEST(work_runs_only_when_its_stream_is_waited_for) {
    const Trace trace;
    cudaStream_t first = make_stream(cudaStreamNonBlocking);
    cudaStream_t second = make_stream(cudaStreamNonBlocking);
    const uint64_t waits = o8_emulation_read_counters().waits;
    ASSERT_OK(trace.append(1, first));
    ASSERT_OK(trace.append(2, second));
    ASSERT_OK(trace.append(3, second));
    ck_assert_int_eq(cudaStreamQuery(second), cudaErrorNotReady);
    ck_assert_uint_eq(o8_emulation_read_counters().waits, waits);
    ASSERT_OK(cudaStreamSynchronize(second));
    ck_assert_uint_eq(o8_emulation_read_counters().waits, waits + 1);
    ck_assert_uint_eq(trace.read(), 23);
    while (cudaStreamQuery(first) == cudaErrorNotReady) continue;
    ck_assert_uint_eq(trace.read(), 231);
}
END_TEST

START_TEST(the_legacy_stream_orders_blocking_streams) {
    const Trace trace;
    cudaStream_t first = make_stream(cudaStreamDefault), second = make_stream(cudaStreamDefault);
    ASSERT_OK(trace.append(1, first));
    ASSERT_OK(trace.append(2, nullptr));
    ASSERT_OK(trace.append(3, second));
    ASSERT_OK(cudaStreamDestroy(first));
    ck_assert_int_eq(trace.append(4, first), cudaErrorInvalidResourceHandle);
    ASSERT_OK(cudaStreamSynchronize(second));
    ck_assert_uint_eq(trace.read(), 123);
}
END_TEST

START_TEST(asynchronous_copies_read_the_host_at_once_and_write_it_late) {
    const Trace trace;
    unsigned host = 7;
    ASSERT_OK(cudaMemcpyAsync(trace.get(), &host, sizeof host, cudaMemcpyHostToDevice));
    host = 0;
    ASSERT_OK(cudaMemcpyAsync(&host, trace.get(), sizeof host, cudaMemcpyDeviceToHost));
    ck_assert_uint_eq(host, 0);
    cudaEvent_t copied = nullptr;
    ASSERT_OK(cudaEventCreate(&copied));
    ASSERT_OK(cudaEventRecord(copied));
    ASSERT_OK(cudaEventSynchronize(copied));
    ck_assert_uint_eq(host, 7);
    ASSERT_OK(cudaEventDestroy(copied));
}
END_TEST

START_TEST(a_launch_needs_the_streams_device_to_be_current) {
    const Trace trace;
    cudaStream_t stream = make_stream(cudaStreamDefault);
    ASSERT_OK(cudaSetDevice(1));
    ck_assert_int_eq(trace.append(1, stream), cudaErrorInvalidResourceHandle);
    ck_assert_int_eq(cudaSetDevice(2), cudaErrorInvalidDevice);
}
END_TEST

START_TEST(a_graph_replays_the_arguments_that_it_captured) {
    const Trace trace;
    cudaStream_t stream = make_stream(cudaStreamDefault);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    ASSERT_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    for (unsigned digit = 1; digit <= 2; digit++) ASSERT_OK(trace.append(digit, stream));
    ASSERT_OK(cudaStreamEndCapture(stream, &graph));
    ASSERT_OK(cudaGraphInstantiate(&executable, graph));
    ASSERT_OK(cudaGraphDestroy(graph));
    ck_assert_uint_eq(trace.read(), 0);
    for (int replay = 0; replay < 2; replay++) ASSERT_OK(cudaGraphLaunch(executable, stream));
    ASSERT_OK(cudaGraphExecDestroy(executable));
    ck_assert_uint_eq(trace.read(), 1212);
}
END_TEST

constexpr cudaError_t (*unfit_for_capture[])(const Trace &, cudaStream_t) = {
    [](const Trace &, cudaStream_t) {
        void *memory = nullptr;
        return cudaMalloc(&memory, 1);
    },
    [](const Trace &trace, cudaStream_t) { return cudaFree(trace.get()); },
    [](const Trace &trace, cudaStream_t) { return trace.append(1, nullptr); },
    [](const Trace &trace, cudaStream_t) {
        unsigned host = 0;
        return cudaMemcpy(&host, trace.get(), sizeof host, cudaMemcpyDeviceToHost);
    },
    [](const Trace &, cudaStream_t stream) { return cudaStreamSynchronize(stream); },
    [](const Trace &, cudaStream_t stream) { return cudaStreamQuery(stream); },
    [](const Trace &, cudaStream_t) { return cudaDeviceSynchronize(); },
};

START_TEST(allocating_waiting_or_using_the_legacy_stream_spoils_a_capture) {
    const Trace trace;
    cudaStream_t stream = make_stream(cudaStreamDefault);
    ASSERT_OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    ck_assert_int_ne(unfit_for_capture[_i](trace, stream), cudaSuccess);
    cudaGraph_t graph = nullptr;
    ck_assert_int_eq(cudaStreamEndCapture(stream, &graph), cudaErrorStreamCaptureInvalidated);
    ck_assert_ptr_null(graph);
}
END_TEST

START_TEST(threads_share_the_runtime) {
    constexpr unsigned rounds = 200;
    const DeviceArray<unsigned long long> total(1);
    const auto count = +[](unsigned long long *sum) { atomicAdd(sum, o8_warp_broadcast(1)); };
    const auto work = [&] {
        for (unsigned round = 0; round < rounds; round++) {
            const DeviceArray<char> churn(100);
            cudaStream_t stream = make_stream(round % 2);
            ASSERT_OK(o8_launch(count, 2, 32, stream, total.get()));
            ASSERT_OK(cudaStreamDestroy(stream));
        }
    };
    std::thread threads[] = {std::thread(work), std::thread(work), std::thread(work)};
    for (std::thread &thread : threads) thread.join();
    ck_assert_uint_eq(total.read()[0], std::size(threads) * rounds * 64);
}
END_TEST

} // namespace

TCase *stream_tests() {
    TCase *tests = tcase_create("streams");
    tcase_add_test(tests, work_runs_only_when_its_stream_is_waited_for);
    tcase_add_test(tests, the_legacy_stream_orders_blocking_streams);
    tcase_add_test(tests, asynchronous_copies_read_the_host_at_once_and_write_it_late);
    tcase_add_test(tests, a_launch_needs_the_streams_device_to_be_current);
    tcase_add_test(tests, a_graph_replays_the_arguments_that_it_captured);
    tcase_add_loop_test(tests, allocating_waiting_or_using_the_legacy_stream_spoils_a_capture, 0,
                        std::size(unfit_for_capture));
    tcase_add_test(tests, threads_share_the_runtime);
    return tests;
}
