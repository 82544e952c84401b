// Tests of the emulation itself: that it computes what CUDA does, and catches what it claims to.
#pragma once

#include <emulation.h>
#include <launch.cuh>
#include <warp.cuh>

#include <check.h>

#include <vector>

#define ASSERT_OK(call) ck_assert_int_eq(call, cudaSuccess)

TCase *fault_tests();
TCase *kernel_tests();
TCase *stream_tests();

// Zeroed memory on the current device.
template <class T> class DeviceArray {
  public:
    explicit DeviceArray(size_t count) : count_(count) {
        ASSERT_OK(cudaMalloc(&data_, count * sizeof(T)));
        ASSERT_OK(cudaMemset(data_, 0, count * sizeof(T)));
        ASSERT_OK(cudaStreamSynchronize(nullptr));
    }
    DeviceArray(const DeviceArray &) = delete;
    DeviceArray &operator=(const DeviceArray &) = delete;
    ~DeviceArray() { cudaFree(data_); }

    T *get() const { return data_; }

    // Through the legacy stream, so without waiting for non-blocking ones.
    std::vector<T> read() const {
        std::vector<T> host(count_);
        ASSERT_OK(cudaMemcpy(host.data(), data_, count_ * sizeof(T), cudaMemcpyDeviceToHost));
        return host;
    }

  private:
    T *data_ = nullptr;
    size_t count_;
};

template <class Argument>
void run(void (*kernel)(Argument), unsigned blocks, unsigned threads, const Argument &argument) {
    ASSERT_OK(o8_launch(kernel, blocks, threads, nullptr, argument));
    ASSERT_OK(cudaDeviceSynchronize());
}
