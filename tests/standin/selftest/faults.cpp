// Faults that must be caught, and explained.
#include "selftest.hpp"

#include <sys/wait.h>
#include <unistd.h>

namespace {

constexpr int buffer_bytes = 101;

enum Setup { as_usual, unwritten_end, guarded, freed, on_another_device, host_memory };

constexpr CUresult divergence = CUDA_ERROR_ILLEGAL_INSTRUCTION,
                   illegal = CUDA_ERROR_ILLEGAL_ADDRESS,
                   wrong_space = CUDA_ERROR_INVALID_ADDRESS_SPACE,
                   failed = CUDA_ERROR_LAUNCH_FAILED;

const struct Fault {
    const char *kernel;
    unsigned blocks, threads;
    int offset;
    Setup setup;
    CUresult result;
    const char *report;
} faults[] = {
    {"leave_early", 1, 32, 0, as_usual, divergence, "lane 5 has exited"},
    {"leave_early", 1, 4, 0, as_usual, divergence, "lane 4 has exited or was never launched"},
    {"diverge", 1, 32, 0, as_usual, divergence, "waits elsewhere"},
    {"leave_oneself_out", 1, 32, 0, as_usual, divergence, "not the ones that it names"},
    {"split_a_barrier", 1, 64, 0, as_usual, divergence, "another barrier"},
    {"write_at", 1, 1, buffer_bytes, as_usual, illegal, "offset 101 in an allocation of 101"},
    {"read_at", 1, 1, -1, as_usual, illegal, "offset -1 in an allocation of 101"},
    {"read_word_at", 1, 1, 100, as_usual, illegal, "offset 100 in an allocation of 101"},
    {"write_at", 1, 1, 13, guarded, illegal, "guard bytes"},
    {"read_at", 1, 1, 31, guarded, illegal, "guard bytes"},
    {"write_at", 1, 1, 0, freed, illegal, "freed"},
    {"write_at", 1, 1, 0, on_another_device, illegal, "another device"},
    {"write_at", 1, 1, 0, host_memory, illegal, "not global memory"},
    {"write_quad_at", 1, 1, 8, as_usual, CUDA_ERROR_MISALIGNED_ADDRESS, "aligned to 16"},
    {"read_word_at", 1, 1, 2, as_usual, CUDA_ERROR_MISALIGNED_ADDRESS, "aligned to 4"},
    {"read_at", 1, 1, 50, unwritten_end, failed, "never written"},
    {"overrun_local", 1, 1, 16, as_usual, illegal, "offset 16 in a variable of 16"},
    {"read_shared_at", 1, 32, 64, as_usual, illegal, "offset 64 in a variable of 64"},
    {"read_shared_at", 1, 32, 32, as_usual, failed, "never written"},
    {"take_global_for_shared", 1, 1, 0, as_usual, wrong_space, "not in this state space"},
    {"take_constant_for_global", 1, 1, 0, as_usual, wrong_space, "not in this state space"},
    {"shift_in_place", 1, 32, 0, as_usual, failed, "another lane read this"},
    {"read_after_a_shuffle", 1, 32, 0, as_usual, failed, "another lane wrote this"},
    {"write_at", 1, 2, 0, as_usual, failed, "another lane wrote this"},
    {"write_by_lane", 1, 64, 0, as_usual, failed, "another warp wrote this"},
    {"write_by_lane", 2, 32, 0, as_usual, failed, "another block wrote this"},
    {"write_quad_at", 2, 1, 16, as_usual, failed, "another block wrote this"},
    {"mix_atomic_and_plain", 1, 32, 0, as_usual, failed, "a race"},
    {"write_after_noncoherent_read", 1, 1, 0, as_usual, failed, "reads it with .nc"},
    {"trap", 1, 1, 0, as_usual, failed, "trapped"}};

// The first 50 bytes are written in any case, and bytes 13 to 31 may be guards.
CUdeviceptr buffer_for(Setup setup) {
    static char host[buffer_bytes];
    if (setup == host_memory) return o8_cuda_address(host);
    CUdeviceptr buffer = 0;
    ASSERT_OK(cuMemAlloc(&buffer, buffer_bytes));
    ASSERT_OK(cuMemsetD8Async(buffer, 0, setup == unwritten_end ? 50 : buffer_bytes, nullptr));
    ASSERT_OK(cuCtxSynchronize());
    if (setup == guarded) o8_standin.guard(buffer + 13, 19);
    if (setup == freed) ASSERT_OK(cuMemFree(buffer));
    if (setup == on_another_device) use_device(1);
    return buffer;
}

START_TEST(a_fault_says_what_and_where_and_sticks) {
    const Fault &fault = faults[_i];
    const Reports reports;
    const CUdeviceptr buffer = buffer_for(fault.setup);
    ASSERT_OK(
        launch(sample(fault.kernel), fault.blocks, fault.threads, nullptr, buffer, fault.offset));
    const CUresult result = cuStreamSynchronize(nullptr);
    reports.expect(fault.report);
    reports.expect(fault.kernel);
    ck_assert_int_eq(result, fault.result);
    CUdeviceptr more = 0;
    ck_assert_int_eq(cuMemAlloc(&more, 1), fault.result);
    ck_assert_int_eq(cuCtxSynchronize(), fault.result);
}
END_TEST

START_TEST(the_bytes_next_to_a_fault_are_fine) {
    const CUdeviceptr buffer = buffer_for(guarded), partial = buffer_for(unwritten_end);
    for (const int offset : {0, 12, 32, buffer_bytes - 1})
        ASSERT_OK(run(sample("write_at"), 1, 1, buffer, offset));
    ASSERT_OK(run(sample("read_at"), 1, 1, partial, 49));
    ASSERT_OK(run(sample("overrun_local"), 1, 1, partial, 15));
    ASSERT_OK(run(sample("read_shared_at"), 1, 32, partial, 31));
    ASSERT_OK(run(sample("write_by_lane"), 1, 32, partial));
    ck_assert_uint_eq(o8_standin.read_counters().unwritten_reads, 0);
}
END_TEST

START_TEST(padding_and_copies_carry_unwritten_bytes_and_are_counted) {
    const Reports reports;
    const CUdeviceptr from = buffer_for(unwritten_end), to = buffer_for(as_usual);
    ASSERT_OK(run(sample("read_word_at"), 1, 1, from, 48));
    ck_assert_uint_eq(o8_standin.read_counters().unwritten_reads, 1);
    ASSERT_OK(cuMemcpyAsync(to + 1, from, 60, nullptr));
    for (const int offset : {50, 61}) ASSERT_OK(run(sample("read_at"), 1, 1, to, offset));
    ck_assert_uint_eq(o8_standin.read_counters().unwritten_reads, 2);
    ck_assert_int_eq(run(sample("read_at"), 1, 1, to, 51), failed);
    reports.expect("never written");
}
END_TEST

START_TEST(freeing_does_not_wait_for_queued_work) {
    const Reports reports;
    const CUdeviceptr buffer = buffer_for(as_usual);
    ASSERT_OK(launch(sample("write_at"), 1, 1, nullptr, buffer, 0));
    ASSERT_OK(cuMemFree(buffer));
    ck_assert_int_eq(cuCtxSynchronize(), illegal);
    reports.expect("freed");
}
END_TEST

START_TEST(host_code_that_touches_device_memory_is_stopped) {
    const Reports reports;
    auto *buffer = static_cast<volatile char *>(o8_cuda_pointer(buffer_for(as_usual)));
    const pid_t child = fork();
    if (child == 0) _exit(buffer[0]);
    int status = 0;
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    ck_assert_int_ne(status, 0);
    reports.expect("host code touched device memory");
}
END_TEST

START_TEST(a_leak_shows_in_the_counters) {
    buffer_for(freed);
    ASSERT_OK(run(sample("call_functions"), 1, 64, DeviceArray<int>(64).get()));
    ck_assert_uint_eq(o8_standin.read_counters().live_allocations, 0);
    buffer_for(as_usual);
    ck_assert_uint_eq(o8_standin.read_counters().live_allocations, 1);
    ck_assert_uint_eq(o8_standin.read_counters().allocations, 3);
}
END_TEST

const struct Refusal {
    const char *ptx, *report;
} refusals[] = {{"sin.approx.f32 d, d;", "unknown instruction sin"},
                {"add.cc.u32 d, d, d;", "unknown modifier .cc"},
                {"prmt.b32.f4e d, d, d, d;", "unknown modifier .f4e"},
                {"ld.volatile.u32 d, [out];", "unknown modifier .volatile"},
                {"st.global.nc.u32 [out], d;", "unknown modifier .nc"},
                {"add.f16x2 d, d, d;", "unknown with the type .f16x2"},
                {"atom.add.f32 d, [out], d;", "unknown with the type .f32"},
                {"add.f32 d, d, d;", "rounding mode is missing"},
                {"div.approx.f32 d, d, d;", "rounding mode is missing"},
                {"max.f32 d, d, d, d;", "expected 3 operands"},
                {"add.u64 out, d, d;", "a register of 32 bits where 64 belong"},
                {"mov.u32 d, %clock;", "unknown name `%clock`"},
                {"{ .reg .b32 inner; } mov.u32 d, inner;", "unknown name `inner`"},
                {"bra nowhere;", "unknown label nowhere"},
                {"call vprintf, ();", "unknown function vprintf"},
                {".tex .u64 image;", "unknown directive `.tex`"}};

START_TEST(unknown_ptx_is_refused_even_if_it_would_not_run) {
    const Reports reports;
    CUfunction kernel = kernel_of(std::string(".reg .b32 d; ret;") + refusals[_i].ptx);
    ck_assert_int_eq(run(kernel, 1, 1, CUdeviceptr{}), CUDA_ERROR_INVALID_PTX);
    reports.expect(refusals[_i].report);
}
END_TEST

} // namespace

TCase *fault_tests() {
    TCase *tests = tcase_create("faults");
    tcase_add_loop_test(tests, a_fault_says_what_and_where_and_sticks, 0, std::size(faults));
    tcase_add_test(tests, the_bytes_next_to_a_fault_are_fine);
    tcase_add_test(tests, padding_and_copies_carry_unwritten_bytes_and_are_counted);
    tcase_add_test(tests, freeing_does_not_wait_for_queued_work);
    tcase_add_test(tests, host_code_that_touches_device_memory_is_stopped);
    tcase_add_test(tests, a_leak_shows_in_the_counters);
    tcase_add_loop_test(tests, unknown_ptx_is_refused_even_if_it_would_not_run, 0,
                        std::size(refusals));
    return tests;
}
