// Tests of the stand-in itself: that it computes what CUDA does, and catches what it claims to.
// Each runs in its own process, with device 0 current.
#pragma once

#include "common/cuda_driver.h"
#include "o8_standin_tests_fatbins.h"
#include "tests/standin/standin.h"

#include <check.h>
#undef fail // streams have a member of that name

#include <cstdio>
#include <string>
#include <vector>

#define ASSERT_OK(call) ck_assert_int_eq(call, CUDA_SUCCESS)

extern "C" const o8_standin_controls o8_standin;

TCase *arithmetic_tests();
TCase *driver_tests();
TCase *fault_tests();
TCase *kernel_tests();
TCase *stream_tests();

CUcontext use_device(int index);
CUstream make_stream(unsigned flags);

CUfunction kernel_in(const void *image, const char *name);
inline CUfunction sample(const char *name) { return kernel_in(o8_fatbin_samples, name); }

// A kernel of this PTX, for which the register `out` holds its first argument.
CUfunction kernel_of(const std::string &body, const std::string &more_parameters = "");

template <class... Arguments>
CUresult launch(CUfunction kernel, unsigned blocks, unsigned threads, CUstream stream,
                Arguments... arguments) {
    void *pointers[] = {&arguments...};
    return cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, pointers, nullptr);
}

template <class... Arguments>
CUresult run(CUfunction kernel, unsigned blocks, unsigned threads, Arguments... arguments) {
    const CUresult result = launch(kernel, blocks, threads, nullptr, arguments...);
    return result ? result : cuCtxSynchronize();
}

// Memory on the current device.
template <class T> class DeviceArray {
  public:
    explicit DeviceArray(size_t count) : DeviceArray(std::vector<T>(count)) {}
    explicit DeviceArray(const std::vector<T> &values) : count_(values.size()) {
        ASSERT_OK(cuMemAlloc(&address_, count_ * sizeof(T)));
        copy(address_, o8_cuda_address(values.data()));
    }
    DeviceArray(const DeviceArray &) = delete;
    DeviceArray &operator=(const DeviceArray &) = delete;
    ~DeviceArray() { cuMemFree(address_); }

    CUdeviceptr get() const { return address_; }

    // Through the legacy stream, so without waiting for non-blocking ones.
    std::vector<T> read() const {
        std::vector<T> host(count_);
        copy(o8_cuda_address(host.data()), address_);
        return host;
    }

  private:
    void copy(CUdeviceptr to, CUdeviceptr from) const {
        ASSERT_OK(cuMemcpyAsync(to, from, count_ * sizeof(T), nullptr));
        ASSERT_OK(cuStreamSynchronize(nullptr));
    }

    CUdeviceptr address_ = 0;
    size_t count_;
};

// Takes over stderr.
class Reports {
  public:
    Reports();
    void expect(const char *words) const;

  private:
    std::FILE *file_;
};
