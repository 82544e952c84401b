/* Equal bits where the back ends part ways: at the limits of CUDA's short roots and quotients, at
 * the ends of blocks, warps and launches, and at every alignment. */
#include "support/snapshot.h"

#include <float.h>

static const struct precisions {
    o8_dtype dtype;
    o8_rounding rounding;
    settings storage;
} formats[] = {
    {O8_F32, O8_ROUND_STOCHASTIC, {OPTION(state_bits, 8)}},
    {O8_BF16, O8_ROUND_STOCHASTIC, {OPTION(state_bits, 8)}},
    {O8_F32, O8_ROUND_STOCHASTIC, {OPTION(state_bits, 32)}},
    {O8_F32, O8_ROUND_STOCHASTIC, {OPTION(state_bits, 8), OPTION(codec, O8_CODEC_DYNAMIC)}},
    {O8_F16, O8_ROUND_STOCHASTIC, {OPTION(state_bits, 8)}},
    {O8_BF16, O8_ROUND_STOCHASTIC, {OPTION(state_bits, 32)}},
    {O8_BF16, O8_ROUND_NEAREST, {OPTION(state_bits, 8)}},
    {O8_BF16, O8_ROUND_RESIDUAL8, {OPTION(state_bits, 8)}},
    {O8_BF16, O8_ROUND_RESIDUAL16, {OPTION(state_bits, 8)}},
    {O8_BF16, O8_ROUND_MASTER, {OPTION(state_bits, 8)}},
    {O8_F16, O8_ROUND_NEAREST, {OPTION(state_bits, 8)}},
    {O8_F16, O8_ROUND_RESIDUAL16, {OPTION(state_bits, 8)}}};
enum { MAIN_FORMATS = 4 }; /* they have each storage, and hold any gradient */

/* The same tensors on several devices. The first is portable C, which the others must match. */
typedef struct panel {
    int count;
    rig *rigs[O8_ISA_NEON + 1];
    rig *careful; /* if not NULL, one more, whose gradients have a NaN in every chunk */
    rng noise;
} panel;

static panel new_panel(void) {
    panel p = {1, {rig_on((o8_device){.isa = O8_ISA_PORTABLE}, CORE)}, NULL, {1}};
    if (testing_cuda()) p.rigs[p.count++] = rig_new(CORE);
    for (o8_isa isa = O8_ISA_AVX2; isa <= O8_ISA_NEON; isa++)
        if (o8_device_check((o8_device){.isa = isa}, NULL) == O8_OK)
            p.rigs[p.count++] = rig_on((o8_device){.isa = isa}, CORE);
    return p;
}

static panel new_panel_with_careful(void) {
    panel p = new_panel();
    p.careful = p.rigs[p.count++] = rig_new(CORE);
    return p;
}

/* Every chunk has one of these elements. Beside a careful rig they stay zero, in weight and state,
 * whether they are left out or have a zero gradient. */
static bool is_spare(const panel *p, int64_t element) { return p->careful && element % 4 == 3; }

static double *new_values(const panel *p, size_t index) {
    return host_alloc((size_t)p->rigs[0]->slots[index]->weight.size * sizeof(double));
}

static void set_weights(const panel *p, size_t index, const double *weights) {
    for (int k = 0; k < p->count; k++) {
        const slot *s = p->rigs[k]->slots[index];
        array_write(s->weight, weights);
        if (s->master.data) array_write(s->master, weights);
    }
}

static void set_grads(const panel *p, size_t index, double *grads) {
    for (int k = 0; k < p->count; k++) {
        const array grad = p->rigs[k]->slots[index]->grad;
        for (int64_t i = 0; i < grad.size; i++)
            if (is_spare(p, i)) grads[i] = p->rigs[k] == p->careful ? NAN : 0;
        array_write(grad, grads);
    }
}

static double *draw_values(panel *p, size_t index, double scale) {
    double *values = new_values(p, index);
    for (int64_t i = 0; i < p->rigs[0]->slots[index]->weight.size; i++)
        values[i] = is_spare(p, i) ? 0 : scale * random_signed(&p->noise);
    return values;
}

static size_t add(panel *p, o8_options options, int format, int rows, int row_length) {
    const size_t index = p->rigs[0]->count;
    apply_settings(&options, formats[format].storage);
    options.rounding = formats[format].rounding;
    for (int k = 0; k < p->count; k++)
        rig_add(p->rigs[k], options, shaped(formats[format].dtype, rows, row_length));
    set_weights(p, index, draw_values(p, index, 1));
    return index;
}

static void draw_grads(panel *p, double scale) {
    for (size_t i = 0; i < p->rigs[0]->count; i++) set_grads(p, i, draw_values(p, i, scale));
}

static void forget_left_out(const rig *r) {
    for (size_t i = 0; i < r->count; i++) {
        o8_state_header header = slot_header(r->slots[i]);
        header.nonfinite = 0;
        device_write(r->config.device, r->slots[i]->state.header.data, &header, sizeof header);
    }
}

static void require_agreement(const panel *p) {
    const snapshot *expected = take_snapshot(p->rigs[0], EVERYTHING);
    for (int k = 1; k < p->count; k++) {
        const rig *r = p->rigs[k];
        const char *name = NULL;
        REQUIRE_OK(o8_device_check(r->config.device, &name));
        if (r == p->careful) {
            REQUIRE_TRUE(slot_header(r->slots[0]).nonfinite > 0);
            for (int i = 0; i < p->count; i++) forget_left_out(p->rigs[i]);
            expected = take_snapshot(p->rigs[0], WEIGHTS | STATE);
        }
        const char *difference = first_difference(r, expected);
        REQUIRE(!difference, "step %d, %s%s: %s", (int)slot_header(r->slots[0]).step, name,
                r == p->careful ? ", carefully" : "", difference);
    }
}

static void step(const panel *p) {
    for (int k = 0; k < p->count; k++) rig_step(p->rigs[k]);
    require_agreement(p);
}

static void run_noisy(panel *p, int steps) {
    for (int k = 0; k < p->count; k++) {
        p->rigs[k]->config.max_grad_norm = 1;
        p->rigs[k]->config.zero_grad = true;
    }
    for (int i = 0; i < steps; i++) {
        draw_grads(p, 1);
        step(p);
    }
}

static bool has_eps(o8_rule rule) { return o8_rule_has_option(rule, "eps"); }

/* Around these, a gradient, its average, its square or its root passes a limit of the floats, of
 * the short sequences, or of a codec. */
static const int edge_exponents[] = {-146, -126, -122, -110, -106, -100, -96, -74, -70, -63,
                                     -58,  -49,  -44,  0,    24,   29,   49,  62,  64};

/* The first rows stay near one edge each, and the rest mix them. Some elements are zero. */
static void draw_edge_grads(panel *p, size_t index) {
    const o8_tensor *tensor = &p->rigs[0]->slots[index]->tensor;
    double *grads = draw_values(p, index, 4);
    for (int64_t i = 0, edge = 0; i < tensor->rows * tensor->row_length; i++) {
        const int64_t row = i / tensor->row_length % COUNT(edge_exponents);
        const bool mixed = i / tensor->row_length >= COUNT(edge_exponents);
        if (!mixed) edge = row;
        if (mixed && i % 8 == 0) edge = random_below(&p->noise, COUNT(edge_exponents));
        grads[i] = ldexp(one_in(&p->noise, 8) ? 0 * grads[i] : grads[i], edge_exponents[edge]);
    }
    set_grads(p, index, grads);
}

START_TEST(extreme_gradients_and_eps_give_equal_bits) {
    static const double epsilons[] = {1e-30, 1e-8, 0x1.fp23, 0x1p29, 1e38};
    describe_case("%s", variants[_i].name);
    panel p = new_panel_with_careful();
    o8_options options = variant_options(_i);
    options.weight_decay = 0;
    for (int e = 0; e < (has_eps(options.rule) ? COUNT(epsilons) : 1); e++) {
        if (has_eps(options.rule)) options.eps = epsilons[e];
        for (int k = 0; k < 2 * MAIN_FORMATS; k++) {
            size_t index = add(&p, options, k / 2, COUNT(edge_exponents) + 5, k % 2 ? 61 : 64);
            /* Any other weight would hide the last bits of a small update. */
            set_weights(&p, index, new_values(&p, index));
        }
    }
    for (int i = 0; i < 3; i++) {
        for (size_t index = 0; index < p.rigs[0]->count; index++) draw_edge_grads(&p, index);
        step(&p);
    }
}
END_TEST

/* Each step takes two binades off every average. */
static o8_options forgetful_options(int path) {
    o8_options options = variant_options(path);
    double *rates[] = {&options.beta1, &options.beta2, &options.beta3, &options.momentum,
                       &options.alpha};
    for (int i = 0; i < COUNT(rates); i++)
        if (*rates[i] > 0) *rates[i] = 0.26;
    options.weight_decay = 0;
    return options;
}

START_TEST(state_decays_to_nothing_with_equal_bits) {
    describe_case("%s", variants[_i].name);
    panel p = new_panel_with_careful();
    for (int k = 0; k < 2 * MAIN_FORMATS; k++)
        add(&p, forgetful_options(_i), k / 2, 2, k % 2 ? 61 : 64);
    draw_grads(&p, 0x1p-30);
    step(&p);
    draw_grads(&p, 0);
    for (int i = 0; i < 64; i++) {
        for (size_t index = 0; index < p.rigs[0]->count; index++)
            set_weights(&p, index, new_values(&p, index));
        step(&p);
    }
}
END_TEST

/* A half warp has four blocks of a tile's 32. Formats that write floats need rows of 64. */
START_TEST(aligned_rows_may_end_anywhere_in_a_block_or_a_warp) {
    static const int shapes[][2] = {{1, 8},   {3, 64},  {4, 120}, {5, 128}, {7, 136},  {8, 192},
                                    {9, 248}, {3, 264}, {7, 320}, {33, 64}, {11, 576}, {1, 3392}};
    describe_case("format %d", _i);
    panel p = new_panel();
    for (int k = 0; k < COUNT(shapes); k++) {
        add(&p, o8_default_options(O8_ADAMW), _i, shapes[k][0], shapes[k][1]);
        add(&p, variant_options(3 + (k + _i) % (path_count() - 3)), _i, shapes[k][0], shapes[k][1]);
    }
    run_noisy(&p, 2);
}
END_TEST

static void move_array(array *a, void **pointer, int offset) {
    if (!a->data) return;
    array moved = array_new(a->device, a->dtype, a->size, offset);
    array_write(moved, array_read(*a));
    *a = moved;
    *pointer = moved.data;
}

static void move_buffer(const slot *s, o8_buffer *buffer, int offset) {
    const size_t width = buffer->bytes / (size_t)s->weight.size;
    if (width) buffer->data = device_alloc(s->weight.device, buffer->bytes, width * (size_t)offset);
}

enum { WEIGHT, GRAD, EXTRA, FIRST_STATE, ALL_ARRAYS = FIRST_STATE + O8_MAX_STATES };

/* Before its first step. */
static void misalign(slot *s, int which, int offset) {
    const bool all = which == ALL_ARRAYS;
    if (all || which == WEIGHT) move_array(&s->weight, &s->tensor.weight, offset);
    if (all || which == GRAD) move_array(&s->grad, &s->tensor.grad, offset);
    if (all || which == EXTRA) {
        move_array(&s->master, (void **)&s->tensor.master, offset);
        move_buffer(s, &s->state.residual, offset);
    }
    for (int i = 0; i < O8_MAX_STATES; i++)
        if (all || which == FIRST_STATE + i) move_buffer(s, &s->state.values[i], offset);
}

/* The rows end just before, at and after the elements that the first thread takes over. */
START_TEST(any_array_may_start_at_any_offset) {
    static const int shapes[][2] = {{2, 256}, {8, 255}, {9, 3}, {3, 257}, {2, 506}, {1, 320}};
    describe_case("format %d", _i);
    panel p = new_panel();
    for (int offset = 1; offset < 8; offset++) {
        for (int k = 0; k < ALL_ARRAYS + COUNT(shapes); k++) {
            const int which = k < ALL_ARRAYS ? k : ALL_ARRAYS;
            const int *shape = shapes[k < ALL_ARRAYS ? offset % 2 * (k % 2 ? 5 : 3) : k - which];
            const o8_rule rule = which == FIRST_STATE + 2 ? O8_ADEMAMIX : O8_ADAMW;
            const size_t index = add(&p, o8_default_options(rule), _i, shape[0], shape[1]);
            for (int i = 1; i < p.count; i++) misalign(p.rigs[i]->slots[index], which, offset);
        }
    }
    run_noisy(&p, 2);
}
END_TEST

/* One step over the tensors of all the panels' rigs on one device. */
static void step_together(const panel *panels, int panel_count, int side) {
    o8_param *params = host_alloc((size_t)panel_count * MAX_SLOTS * sizeof *params);
    size_t count = 0;
    for (const panel *p = panels; p < panels + panel_count; p++)
        for (size_t i = 0; i < p->rigs[side]->count; i++)
            params[count++] = p->rigs[side]->params[i];
    rig *first = panels[0].rigs[side];
    first->config.max_grad_norm = 1;
    o8_workspace workspace = {0};
    REQUIRE_OK(o8_workspace_describe(&workspace, params, count));
    workspace.host.data = device_alloc_unwritten(cpu_device, workspace.host.bytes, 0);
    workspace.device.data = device_alloc_unwritten(first->config.device, workspace.device.bytes, 0);
    REQUIRE_OK(o8_step(&first->config, params, count, first->step_state, &workspace, NULL));
}

/* A warp searches among 32 tensors at a time, and so needs a third round for more than 1024. */
START_TEST(one_launch_finds_each_of_many_tensors) {
    static const int counts[] = {2, 32, 33, 65, 1024, 1025, 1090};
    panel panels[3] = {new_panel(), new_panel(), new_panel()};
    const int count = counts[_i];
    describe_case("%d tensors", count);
    for (int k = 0; k < count; k++)
        add(&panels[k * COUNT(panels) / count], plain_adamw(), 1, k % 31 == 1 ? 33 : 1, 8);
    for (int k = 0; k < COUNT(panels); k++) draw_grads(&panels[k], 1);
    for (int side = 0; side < panels[0].count; side++) step_together(panels, COUNT(panels), side);
    for (int k = 0; k < COUNT(panels); k++) require_agreement(&panels[k]);
}
END_TEST

/* Over the first weights: quiet and signalling ones, of either sign and with payloads. */
static void write_nans(array weights) {
    static const uint16_t bf16[] = {0x7fc0, 0xffc0, 0x7f81, 0xffa5, 0x7fff, 0xffff};
    static const uint16_t f16[] = {0x7e00, 0xfe00, 0x7c01, 0xfd55, 0x7fff, 0xffff};
    static const uint32_t f32[] = {0x7fc00000, 0xffc00000, 0x7f800001,
                                   0xffa55aa5, 0x7fffffff, 0xffffffff};
    const void *const nans[] = {[O8_F32] = f32, [O8_BF16] = bf16, [O8_F16] = f16};
    if (weights.data)
        device_write(weights.device, weights.data, nans[weights.dtype],
                     COUNT(f32) * dtype_bytes(weights.dtype));
}

/* A GPU has its own conversions to 16 bits, and a NaN of its own. */
START_TEST(nan_and_overflowing_weights_give_equal_bits) {
    static const double weights[] = {INFINITY,   -INFINITY,   FLT_MAX, -FLT_MAX,
                                     0x1.fep127, -0x1.fep127, 65504,   -65504,
                                     -0.0,       0x1p-133,    1};
    static const double rates[] = {1e-3, 20, 0x1p118, 0x1p119, 0x1p120, 0x1p127};
    describe_case("format %d", _i);
    panel p = new_panel();
    for (int k = 0; k < 2 * COUNT(rates); k++) {
        o8_options options = o8_default_options(O8_LION);
        if (k / 2 % 2) options = plain_adamw();
        options.lr = rates[k / 2];
        const int length = k % 2 ? 259 : 320;
        const size_t index = add(&p, options, _i, 1, length);
        double *values = new_values(&p, index);
        /* Every other run of 64 is finite, and so takes the quick update. */
        for (int i = 0; i < length; i++)
            values[i] = weights[i / 64 % 2 ? i % COUNT(weights) : 2 + i % (COUNT(weights) - 2)];
        set_weights(&p, index, values);
        for (int i = 0; i < p.count; i++) {
            write_nans(p.rigs[i]->slots[index]->weight);
            write_nans(p.rigs[i]->slots[index]->master);
        }
    }
    for (int i = 0; i < 3; i++) {
        draw_grads(&p, 1);
        step(&p);
    }
}
END_TEST

SUITE(edges) {
    add_test(suite, extreme_gradients_and_eps_give_equal_bits, path_count(), QUICK);
    add_test(suite, state_decays_to_nothing_with_equal_bits, path_count(), QUICK);
    add_test(suite, aligned_rows_may_end_anywhere_in_a_block_or_a_warp, COUNT(formats), QUICK);
    add_test(suite, any_array_may_start_at_any_offset, COUNT(formats), QUICK);
    add_test(suite, one_launch_finds_each_of_many_tensors, 7, QUICK);
    add_test(suite, nan_and_overflowing_weights_give_equal_bits, COUNT(formats), QUICK);
}
