#include "fail.h"
#include "machine.h"

#include <cuda_runtime_api.h>
#include <stdio.h>

#define REQUIRE_CUDA(call) require_cuda(call, #call)

static machine gpu;
static cudaEvent_t started, finished;
static o8_buffer copy_source, copy_target;

static void require_cuda(cudaError_t error, const char *call) {
    if (error != cudaSuccess) fail("%s: %s", call, cudaGetErrorString(error));
}

static void *allocate(size_t bytes) {
    void *memory = NULL;
    REQUIRE_CUDA(cudaMalloc(&memory, bytes));
    return memory;
}

static void release(void *memory) { REQUIRE_CUDA(cudaFree(memory)); }

static void upload(void *to, const void *from_host, size_t bytes) {
    REQUIRE_CUDA(cudaMemcpyAsync(to, from_host, bytes, cudaMemcpyHostToDevice, gpu.stream));
    REQUIRE_CUDA(cudaStreamSynchronize(gpu.stream));
}

static void copy(void *to, const void *from, size_t bytes) {
    REQUIRE_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, gpu.stream));
}

/* The stream is idle when the clock starts, so step and copy both pay for their launches. */
static void start_clock(void) {
    REQUIRE_CUDA(cudaStreamSynchronize(gpu.stream));
    REQUIRE_CUDA(cudaEventRecord(started, gpu.stream));
}

static double stop_clock(void) {
    float milliseconds = 0;
    REQUIRE_CUDA(cudaEventRecord(finished, gpu.stream));
    REQUIRE_CUDA(cudaEventSynchronize(finished));
    REQUIRE_CUDA(cudaEventElapsedTime(&milliseconds, started, finished));
    return milliseconds * 1e-3;
}

static double time_step(o8_optimizer *optimizer) {
    start_clock();
    require_ok(o8_optimizer_step(optimizer, gpu.stream));
    return stop_clock();
}

static void reserve(o8_buffer *buffer, size_t bytes) {
    if (buffer->bytes >= bytes) return;
    release(buffer->data);
    *buffer = (o8_buffer){allocate(bytes), bytes};
    REQUIRE_CUDA(cudaMemsetAsync(buffer->data, 0x5a, bytes, gpu.stream));
}

static double time_floor(const traffic *moved, int form) {
    (void)form;
    const size_t bytes = traffic_bytes(moved) / 2; /* a copy moves each byte twice */
    reserve(&copy_source, bytes);
    reserve(&copy_target, bytes);
    start_clock();
    copy(copy_target.data, copy_source.data, bytes);
    return stop_clock();
}

static void close_cuda(void) {
    release(copy_source.data);
    release(copy_target.data);
    copy_source = copy_target = (o8_buffer){NULL, 0};
    REQUIRE_CUDA(cudaEventDestroy(started));
    REQUIRE_CUDA(cudaEventDestroy(finished));
    REQUIRE_CUDA(cudaStreamDestroy(gpu.stream));
}

const machine *open_cuda(o8_device device) {
    struct cudaDeviceProp properties;
    cudaStream_t queue = NULL;
    REQUIRE_CUDA(cudaSetDevice(device.index));
    REQUIRE_CUDA(cudaGetDeviceProperties(&properties, device.index));
    REQUIRE_CUDA(cudaStreamCreateWithFlags(&queue, cudaStreamNonBlocking));
    REQUIRE_CUDA(cudaEventCreate(&started));
    REQUIRE_CUDA(cudaEventCreate(&finished));
    gpu = (machine){.floor_name = "device copy",
                    .floor_forms = 1,
                    .stream = queue,
                    .allocate = allocate,
                    .release = release,
                    .upload = upload,
                    .copy = copy,
                    .time_step = time_step,
                    .time_floor = time_floor,
                    .close = close_cuda};
    snprintf(gpu.hardware, sizeof gpu.hardware, "%s", properties.name);
    return &gpu;
}
