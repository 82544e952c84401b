// Faults that must end the process. Each is committed in a child, whose last words are checked.
#include "selftest.hpp"

#include "../runtime/sanitizer.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

constexpr size_t buffer_bytes = 101;

struct Fault {
    const char *report;
    void (*commit)(char *buffer);
};

void leave_early(char * /*buffer*/) {
    if (threadIdx.x != 5) o8_warp_broadcast(0);
}

void diverge(char * /*buffer*/) { threadIdx.x == 5 ? o8_warp_max(0) : o8_warp_min(0); }

template <void (*kernel)(char *), unsigned threads = 32> void in_a_kernel(char *buffer) {
    run(kernel, 1, threads, buffer);
}

#if O8_EMULATION_ASAN
template <size_t offset> void touch(char *buffer) { buffer[offset] = 1; }

void touch_from_another_device(char *buffer) {
    ASSERT_OK(cudaSetDevice(1));
    in_a_kernel<touch<0>>(buffer);
}

void touch_a_guard(char *buffer) {
    o8_emulation_guard(buffer + 13, 19);
    in_a_kernel<touch<13>>(buffer);
}

void misalign(char *buffer) { *reinterpret_cast<uint4 *>(buffer + 8) = {}; }

void leak(char * /*buffer*/) {
    // Several, since a stale copy of an address on the stack hides that one.
    void *memory = nullptr;
    for (int i = 0; i < 8; i++) ASSERT_OK(cudaMalloc(&memory, 1));
}
#endif

// The sanitized build has both ASan and UBSan.
const Fault faults[] = {
    {"the kernel's end", in_a_kernel<leave_early>},
    {"the kernel's end", in_a_kernel<leave_early, 4>},
    {"thread 5", in_a_kernel<diverge>},
#if O8_EMULATION_ASAN
    {"heap-buffer-overflow", in_a_kernel<touch<buffer_bytes>>},
    {"use-after-poison", touch<0>},
    {"use-after-poison", touch_from_another_device},
    {"use-after-poison", touch_a_guard},
    {"requires 16 byte alignment", in_a_kernel<misalign>},
    {"detected memory leaks", leak},
#endif
};

START_TEST(a_fault_ends_the_process_and_says_why) {
    const DeviceArray<char> buffer(buffer_bytes);
    std::FILE *errors = std::tmpfile();
    ck_assert_ptr_nonnull(errors);
    const pid_t child = fork();
    if (child == 0) {
        dup2(fileno(errors), STDERR_FILENO);
        faults[_i].commit(buffer.get());
        std::exit(EXIT_SUCCESS);
    }
    int status = 0;
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    char report[1024] = {};
    ck_assert_int_gt(pread(fileno(errors), report, sizeof report - 1, 0), 0);
    std::fclose(errors);
    ck_assert_int_ne(status, 0);
    ck_assert_msg(std::strstr(report, faults[_i].report), "the report was: %s", report);
}
END_TEST

} // namespace

TCase *fault_tests() {
    TCase *tests = tcase_create("faults");
    tcase_add_loop_test(tests, a_fault_ends_the_process_and_says_why, 0, std::size(faults));
    return tests;
}
