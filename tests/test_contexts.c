/* Which CUDA context the library works in, and which memory it takes. */
#include "support/snapshot.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>

static const o8_device second_device = {.kind = O8_CUDA, .index = 1};

typedef struct lone_step {
    const rig *rig;
    o8_status status;
    CUcontext left;
} lone_step;

static void *step_alone(void *argument) {
    lone_step *step = argument;
    step->status = rig_launch(step->rig);
    if (cu.cuCtxGetCurrent(&step->left) != CUDA_SUCCESS) step->status = O8_DEVICE_ERROR;
    return NULL;
}

START_TEST(a_thread_without_a_context_is_left_without_one) {
    rig *r = rig_new(_i);
    const slot *s = rig_add_flat(r, plain_adamw(), O8_F32);
    array_fill(s->grad, 1);
    rig_prepare(r);
    lone_step step = {.rig = r};
    pthread_t thread;
    REQUIRE_TRUE(pthread_create(&thread, NULL, step_alone, &step) == 0);
    REQUIRE_TRUE(pthread_join(thread, NULL) == 0);
    REQUIRE_EQUAL(step.status, O8_OK);
    REQUIRE_TRUE(step.left == NULL);
    REQUIRE_ALL_NEAR(s->weight, -1e-3, 1e-6);
}
END_TEST

/* One step of SGD, on FLAT_SIZE weights that are followed by their gradients. */
static o8_status step_once(o8_device device, float *memory, CUstream stream) {
    o8_options options = o8_default_options(O8_SGD);
    o8_config config = o8_default_config();
    config.device = device;
    o8_tensor tensor =
        o8_make_tensor(TENSOR_NAME, memory, memory + FLAT_SIZE, O8_F32, 1, FLAT_SIZE);
    o8_optimizer *optimizer = NULL;
    o8_status status = o8_optimizer_create(&optimizer, &options, &config);
    if (status == O8_OK) status = o8_optimizer_add_tensor(optimizer, 0, &tensor, NULL);
    if (status == O8_OK) status = o8_optimizer_step(optimizer, stream);
    o8_optimizer_destroy(optimizer); /* which waits */
    return status;
}

enum { STEP_BYTES = sizeof(float[2][FLAT_SIZE]) };

static float *fill_for_step(float *host) {
    for (int i = 0; i < 2 * FLAT_SIZE; i++) host[i] = i >= FLAT_SIZE;
    return host;
}

static void require_stepped(const float *host) {
    for (int i = 0; i < FLAT_SIZE; i++) REQUIRE_NEAR(host[i], -1e-3, 1e-6);
}

static void destroy_context(void *context) { (void)cu.cuCtxDestroy(context); }

START_TEST(the_callers_own_context_serves) {
    CUcontext own = NULL;
    CUdevice device = 0;
    REQUIRE_CUDA(cu.cuDeviceGet(&device, 0));
    REQUIRE_CUDA(cu.cuCtxCreate_v2(&own, 0, device));
    release_later(destroy_context, own);
    CUstream stream = new_stream();
    float *host = fill_for_step(host_alloc(STEP_BYTES));
    CUdeviceptr memory = 0;
    REQUIRE_CUDA(cu.cuMemAlloc(&memory, STEP_BYTES));
    REQUIRE_CUDA(cu.cuMemcpyAsync(memory, o8_cuda_address(host), STEP_BYTES, stream));
    REQUIRE_OK(step_once(test_device, o8_cuda_pointer(memory), stream));
    REQUIRE_TRUE(current_context() == own);
    REQUIRE_CUDA(cu.cuMemcpyAsync(o8_cuda_address(host), memory, STEP_BYTES, stream));
    REQUIRE_CUDA(cu.cuStreamSynchronize(stream));
    require_stepped(host);
}
END_TEST

static void free_pinned(void *memory) { (void)cu.cuMemFreeHost(memory); }
static void free_managed(void *memory) { (void)cu.cuMemFree(o8_cuda_address(memory)); }

START_TEST(pinned_and_managed_memory_serve) {
    void *memory = NULL;
    CUdeviceptr managed = 0;
    if (_i) {
        REQUIRE_CUDA(cu.cuMemAllocManaged(&managed, STEP_BYTES, CU_MEM_ATTACH_GLOBAL));
        release_later(free_managed, memory = o8_cuda_pointer(managed));
    } else {
        REQUIRE_CUDA(cu.cuMemAllocHost(&memory, STEP_BYTES));
        release_later(free_pinned, memory);
    }
    REQUIRE_OK(step_once(test_device, fill_for_step(memory), NULL));
    require_stepped(memory);
}
END_TEST

START_TEST(another_devices_memory_is_refused) {
    float *memory = device_alloc(second_device, STEP_BYTES, 0);
    REQUIRE_REFUSED(step_once(test_device, memory, NULL), TENSOR_NAME, "weight");
    REQUIRE_OK(step_once(second_device, memory, NULL));
}
END_TEST

START_TEST(another_devices_stream_is_refused) {
    float *memory = device_alloc(second_device, STEP_BYTES, 0);
    REQUIRE_FAILS(step_once(second_device, memory, new_stream()), O8_DEVICE_ERROR, "CUDA");
    REQUIRE_OK(step_once(second_device, memory, NULL));
}
END_TEST

typedef struct counting {
    array values;
    o8_quantized quantized;
    char expected[32];
    int miscounts;
} counting;

static void *count_repeatedly(void *argument) {
    counting *self = argument;
    for (int i = 0; i < 10; i++)
        self->miscounts += o8_quantize(test_device, self->values.data, O8_F32, &self->quantized,
                                       NULL, CU_STREAM_PER_THREAD) != O8_INVALID_ARGUMENT ||
                           !strstr(o8_last_error(), self->expected);
    return NULL;
}

/* There are more threads than the library has counters to lend. */
START_TEST(threads_count_their_own_rejects) {
    enum { THREADS = 100, SIZE = 256 };
    counting *all = host_alloc(THREADS * sizeof *all);
    for (int k = 0; k < THREADS; k++) {
        counting *self = &all[k];
        self->values = array_new(test_device, O8_F32, SIZE, 0);
        array_fill(array_slice(self->values, 0, k + 1), NAN);
        (void)snprintf(self->expected, sizeof self->expected, "has %d element", k + 1);
        self->quantized = o8_make_quantized(O8_CODEC_ADAPTIVE, true, SIZE);
        self->quantized.codes = device_alloc(test_device, SIZE, 0);
        self->quantized.scales =
            device_alloc(test_device, o8_quantized_scale_bytes(&self->quantized), 0);
    }
    pthread_t threads[THREADS];
    for (int k = 0; k < THREADS; k++)
        REQUIRE_TRUE(pthread_create(&threads[k], NULL, count_repeatedly, &all[k]) == 0);
    for (int k = 0; k < THREADS; k++) REQUIRE_TRUE(pthread_join(threads[k], NULL) == 0);
    for (int k = 0; k < THREADS; k++) REQUIRE_EQUAL(all[k].miscounts, 0);
}
END_TEST

SUITE(contexts) {
    if (!testing_cuda()) return;
    add_test(suite, a_thread_without_a_context_is_left_without_one, LEVEL_COUNT, QUICK);
    add_test(suite, the_callers_own_context_serves, 1, QUICK);
    add_test(suite, pinned_and_managed_memory_serve, 2, QUICK);
    add_test(suite, threads_count_their_own_rejects, 1, QUICK);
    if (o8_device_check(second_device, NULL) != O8_OK) return;
    add_test(suite, another_devices_memory_is_refused, 1, QUICK);
    add_test(suite, another_devices_stream_is_refused, 1, QUICK);
}
