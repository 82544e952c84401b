/* What only CUDA has: streams, several devices, and graphs. */
#include "support/snapshot.h"

#include <stdatomic.h>
#include <time.h>

/* Holds up a stream until the test opens it. It gives up after a while, so that a step that waits
 * for the stream fails the test and does not hang it. */
typedef struct gate {
    atomic_bool open, gave_up;
} gate;

static void CUDA_CB wait_at_gate(void *argument) {
    gate *g = argument;
    for (int waited_ms = 0; !g->open && waited_ms < 20000; waited_ms++)
        (void)nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    g->gave_up = !g->open;
}

static int current_device(void) {
    int index = -1;
    REQUIRE_CUDA(cu.cuCtxGetDevice(&index));
    return index;
}

static void step_behind_slow_work(int index, api_level level) {
    REQUIRE_CUDA(use_cuda_device(index));
    CUstream stream = new_stream();
    REQUIRE_CUDA(use_cuda_device(0));
    o8_device device = {.kind = O8_CUDA, .index = index};
    rig *r = rig_on(device, level);
    r->stream = stream;
    r->config.max_grad_norm = 1000;
    const slot *s = rig_add_flat(r, plain_adamw(), O8_F32);
    array late_grad = array_new(device, O8_F32, FLAT_SIZE, 0);
    array_fill(late_grad, 1);
    rig_run(r, 0, 1); /* the driver may wait when it first loads a kernel */
    REQUIRE_ALL_NEAR(s->weight, 0, 0);

    gate *g = host_alloc(sizeof *g);
    REQUIRE_CUDA(use_cuda_device(index));
    REQUIRE_CUDA(cu.cuLaunchHostFunc(stream, wait_at_gate, g));
    REQUIRE_CUDA(cu.cuMemcpyAsync(o8_cuda_address(s->grad.data), o8_cuda_address(late_grad.data),
                                  array_bytes(late_grad), stream));
    REQUIRE_CUDA(use_cuda_device(0));
    o8_status status = rig_launch(r);
    g->open = true;
    REQUIRE_OK(status);
    REQUIRE_EQUAL(current_device(), 0);

    /* These calls must wait by themselves. */
    if (level == HANDLE) {
        o8_stats stats;
        REQUIRE_OK(o8_optimizer_stats(r->handle, &stats, stream));
        REQUIRE_NEAR(stats.step.grad_norm, sqrt(FLAT_SIZE), 1e-6);
    }
    o8_state_header header;
    REQUIRE_OK(o8_state_read_header(device, &s->state, &header, stream));
    REQUIRE_EQUAL(header.step, 2);
    REQUIRE(!g->gave_up, "the step waited for its stream");
    REQUIRE_ALL_NEAR(s->weight, -1e-3 * (0.1 / 0.19) / sqrt(0.001 / 0.001999), 1e-5);
    REQUIRE_EQUAL(current_device(), 0);
}

START_TEST(a_step_queues_behind_slow_work) { step_behind_slow_work(0, _i); }
END_TEST

START_TEST(a_step_leaves_the_current_device_alone) { step_behind_slow_work(1, _i); }
END_TEST

static CUgraph capture_step(rig *r) {
    rig_prepare(r);
    begin_capture(r->stream);
    return end_capture(r->stream, rig_launch(r));
}

static void replay(CUgraph graph, CUstream stream) {
    REQUIRE_CUDA(cu.cuGraphLaunch(instantiate(graph), stream));
}

static rig *full_featured(o8_device device, api_level level) {
    rig *r = rig_on(device, level);
    apply_settings(&r->config,
                   (settings){CONFIG(max_grad_norm, 10), CONFIG(dynamic_loss_scale, true),
                              CONFIG(growth_interval, 2), CONFIG(zero_grad, true)});
    rng noise = {22};
    for (int k = 0; k < variant_count; k++) {
        o8_options options = variant_options(k);
        options.min_8bit_size = 0;
        if (k % 4 == 0) options.percentile_clipping = 20;
        slot_randomize(rig_add(r, options, shaped(k % 3, 2, 300)), &noise, 1);
    }
    return r;
}

START_TEST(a_captured_graph_follows_a_schedule) {
    rig *captured = full_featured(test_device, _i), *direct = full_featured(cpu_device, _i);
    array lr = scalar_new(0), grad_scale = scalar_new(1), skip = scalar_new(0);
    float direct_scale = 1, direct_skip = 0;
    captured->stream = new_stream();
    captured->config.grad_scale_pointer = grad_scale.data;
    captured->config.skip_pointer = skip.data;
    direct->config.grad_scale_pointer = &direct_scale;
    direct->config.skip_pointer = &direct_skip;
    for (size_t k = 0; k < captured->count; k++) captured->slots[k]->options.lr_pointer = lr.data;
    CUgraph graph = capture_step(captured);
    /* The graph may not depend on host memory that the caller is free to reuse. */
    if (_i == CORE) memset(captured->workspace.host.data, 0xff, captured->workspace.host.bytes);

    rng noise = {23};
    for (int step = 1; step <= 8; step++) {
        array_fill(lr, step / 1024.0);
        array_fill(grad_scale, direct_scale = (float)step);
        array_fill(skip, direct_skip = step == 3);
        for (size_t k = 0; k < direct->count; k++) {
            direct->slots[k]->options.lr = step / 1024.0;
            array_randomize(direct->slots[k]->grad, &noise, 60000);
        }
        if (step == 6) array_put(direct->slots[1]->grad, 0, INFINITY);
        restore_snapshot(captured, take_snapshot(direct, GRADS));
        replay(graph, captured->stream);
        rig_step(direct);
        REQUIRE_MATCHES(captured, take_snapshot(direct, EVERYTHING));
    }
    REQUIRE_EQUAL(rig_step_state(captured).skipped_steps, 2);
}
END_TEST

START_TEST(conversions_stay_on_their_stream) {
    const slot *s = rig_add_flat(rig_new(CORE), plain_adamw(), O8_BF16);
    array values = array_new(test_device, O8_F32, FLAT_SIZE, 0);
    o8_quantized q = o8_make_quantized(O8_CODEC_DYNAMIC, true, FLAT_SIZE);
    q.codes = device_alloc(test_device, FLAT_SIZE, 0);
    q.scales = device_alloc(test_device, o8_quantized_scale_bytes(&q), 0);
    uint64_t *rejected = device_alloc(test_device, sizeof *rejected, 0);
    CUstream stream = new_stream();
    begin_capture(stream);
    o8_status status = o8_master_set(test_device, &s->param, values.data, stream);
    if (!status)
        status =
            o8_state_to_f32(test_device, &s->param, (float *[O8_MAX_STATES]){values.data}, stream);
    if (!status) status = o8_master_get(test_device, &s->param, values.data, stream);
    if (!status) status = o8_quantize(test_device, values.data, O8_F32, &q, rejected, stream);
    if (!status) status = o8_dequantize(test_device, &q, s->grad.data, O8_BF16, stream);
    CUgraph graph = end_capture(stream, status);
    array_fill(values, 3);
    replay(graph, stream);
    REQUIRE_ALL_NEAR(s->grad, 3, 0);
}
END_TEST

/* Zeroes the sums, which turns clipping off only if it lands between measuring and deciding. */
static int zero_the_sums(void *context, double *sums, size_t count, void *stream) {
    *(void **)context = stream;
    return cu.cuMemsetD8Async(o8_cuda_address(sums), 0, count * sizeof *sums, stream) !=
           CUDA_SUCCESS;
}

START_TEST(all_reduce_runs_in_stream_order) {
    rig *r = rig_new(_i);
    void *seen = NULL;
    r->stream = new_stream();
    r->config.max_grad_norm = 1;
    r->config.all_reduce = zero_the_sums;
    r->config.all_reduce_context = &seen;
    const slot *s = rig_add_flat(r, o8_default_options(O8_SGD), O8_F32);
    rig_run(r, 1, 1);
    REQUIRE_TRUE(seen == r->stream);
    REQUIRE_ALL_NEAR(s->weight, -1e-3, 1e-6);
}
END_TEST

static size_t launches_of_a_step(rig *r) {
    size_t nodes = 0;
    CUgraph graph = capture_step(r);
    REQUIRE_CUDA(cu.cuGraphGetNodes(graph, NULL, &nodes));
    replay(graph, r->stream);
    return nodes;
}

/* A capture refuses these too, but a step might behave differently outside of one. */
START_TEST(a_step_neither_waits_nor_allocates) {
    rig *r = full_featured(test_device, _i);
    rig_prepare(r);
    o8_standin_counters before = standin->read_counters();
    REQUIRE_OK(rig_launch(r));
    o8_standin_counters after = standin->read_counters();
    REQUIRE_TRUE(after.launches > before.launches);
    REQUIRE_TRUE(after.waits == before.waits && after.allocations == before.allocations);
}
END_TEST

START_TEST(conversions_allocate_nothing) {
    const rig *r = full_featured(test_device, _i);
    float *spare[O8_MAX_STATES], *all[O8_MAX_STATES];
    for (int i = 0; i < O8_MAX_STATES; i++)
        spare[i] = array_new(test_device, O8_F32, r->slots[0]->weight.size, 0).data;
    uint64_t before = standin->read_counters().allocations;
    for (size_t k = 0; k < r->count; k++) {
        const o8_param *param = &r->params[k];
        for (int i = 0; i < O8_MAX_STATES; i++) all[i] = i < param->state->count ? spare[i] : NULL;
        REQUIRE_OK(o8_state_to_f32(test_device, param, all, NULL));
        REQUIRE_OK(o8_state_from_f32(test_device, param, (const float *const *)all, 1, NULL));
        REQUIRE_OK(o8_master_get(test_device, param, spare[0], NULL));
        REQUIRE_OK(o8_master_set(test_device, param, spare[0], NULL));
    }
    REQUIRE_EQUAL(standin->read_counters().allocations, before);
}
END_TEST

START_TEST(the_default_streams_serve_too) {
    rig *r = rig_new(_i % LEVEL_COUNT);
    r->stream = _i / LEVEL_COUNT ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
    const slot *s = rig_add_flat(r, plain_adamw(), O8_F32);
    rig_run(r, 1, 2);
    o8_state_header header;
    REQUIRE_OK(o8_state_read_header(test_device, &s->state, &header, r->stream));
    REQUIRE_EQUAL(header.step, 2);
}
END_TEST

START_TEST(lora_adapters_take_a_few_launches) {
    enum { RANK = 16, WIDTH = 4096, STEPS = 2 };
    rig *r = rig_new(HANDLE);
    r->stream = new_stream();
    for (int k = 0; k < MAX_SLOTS; k++)
        rig_add(r, plain_adamw(), shaped(O8_F32, k % 2 ? RANK : WIDTH, k % 2 ? WIDTH : RANK));
    for (int step = 0; step < STEPS; step++) {
        array grads = array_new(test_device, O8_F32, (int64_t)MAX_SLOTS * RANK * WIDTH, 0);
        array_fill(grads, step);
        for (int64_t k = 0; k < MAX_SLOTS; k++)
            r->slots[k]->tensor.grad = array_slice(grads, k * RANK * WIDTH, 1).data;
        size_t launches = launches_of_a_step(r);
        report("%zu launches", launches);
        REQUIRE_AT_MOST((double)launches, 10);
    }
    for (int k = 0; k < MAX_SLOTS; k++)
        REQUIRE_NEAR(array_at(r->slots[k]->weight, RANK * WIDTH - 1 - k), -7.441e-4, 1e-4);
}
END_TEST

SUITE(streams) {
    if (!testing_cuda()) return;
    add_test(suite, a_step_queues_behind_slow_work, LEVEL_COUNT, QUICK);
    if (o8_device_check((o8_device){.kind = O8_CUDA, .index = 1}, NULL) == O8_OK)
        add_test(suite, a_step_leaves_the_current_device_alone, LEVEL_COUNT, QUICK);
    add_test(suite, a_captured_graph_follows_a_schedule, LEVEL_COUNT, QUICK);
    add_test(suite, conversions_stay_on_their_stream, 1, QUICK);
    add_test(suite, all_reduce_runs_in_stream_order, LEVEL_COUNT, QUICK);
    add_test(suite, the_default_streams_serve_too, 2 * LEVEL_COUNT, QUICK);
    if (standin) add_test(suite, a_step_neither_waits_nor_allocates, LEVEL_COUNT, QUICK);
    if (standin) add_test(suite, conversions_allocate_nothing, LEVEL_COUNT, QUICK);
    add_test(suite, lora_adapters_take_a_few_launches, 1, SLOW);
}
