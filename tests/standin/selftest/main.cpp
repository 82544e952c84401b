#include "selftest.hpp"
#include "tests/support/run_cases.hpp"

#include <unistd.h>

#include <cstring>

CUcontext use_device(int index) {
    CUcontext context = nullptr;
    ASSERT_OK(cuInit(0));
    ASSERT_OK(cuDevicePrimaryCtxRetain(&context, index));
    ASSERT_OK(cuCtxSetCurrent(context));
    return context;
}

CUstream make_stream(unsigned flags) {
    CUstream stream = nullptr;
    ASSERT_OK(cuStreamCreate(&stream, flags));
    return stream;
}

CUfunction kernel_in(const void *image, const char *name) {
    CUlibrary library = nullptr;
    CUkernel kernel = nullptr;
    ASSERT_OK(cuLibraryLoadData(&library, image, nullptr, nullptr, 0, nullptr, nullptr, 0));
    ASSERT_OK(cuLibraryGetKernel(&kernel, library, name));
    return reinterpret_cast<CUfunction>(kernel);
}

CUfunction kernel_of(const std::string &body, const std::string &more_parameters) {
    const std::string text = ".version 8.1 \n .target sm_90 \n .address_size 64 \n"
                             ".visible .entry test(.param .u64 first" +
                             more_parameters + ") { .reg .u64 out; ld.param.u64 out, [first];" +
                             body + "ret; }";
    return kernel_in(text.c_str(), "test");
}

Reports::Reports() : file_(std::tmpfile()) {
    ck_assert_ptr_nonnull(file_);
    dup2(fileno(file_), STDERR_FILENO);
}

void Reports::expect(const char *words) const {
    char text[1024] = {};
    ck_assert_int_ge(pread(fileno(file_), text, sizeof text - 1, 0), 0);
    ck_assert_msg(std::strstr(text, words), "no \"%s\" in the report: %s", words, text);
}

int main() {
    return run_cases(
        "standin", 120,
        {arithmetic_tests(), kernel_tests(), fault_tests(), stream_tests(), driver_tests()},
        [] { use_device(0); });
}
