#include "scenario.h"

#include "snapshot.h"

#define PICK(r, table) ((table)[random_below(r, COUNT(table))])

static double power_of_ten(int exponent) {
    double value = 1;
    for (; exponent > 0; exponent--) value *= 10;
    for (; exponent < 0; exponent++) value /= 10;
    return value;
}

/* Half of them ordinary, and half from 1e-30 to 1e30. */
static double draw_scale(rng *r) {
    return power_of_ten(one_in(r, 2) ? random_below(r, 6) - 4 : random_below(r, 61) - 30);
}

static void draw_config(rng *r, o8_config *config) {
    config->seed = random_bits(r);
    if (one_in(r, 3)) config->max_grad_norm = power_of_ten(random_below(r, 5) - 2);
    config->skip_nonfinite = one_in(r, 6);
    config->zero_grad = one_in(r, 4);
    if (one_in(r, 4)) {
        config->loss_scale = one_in(r, 2) ? 1024 : 3;
        config->dynamic_loss_scale = one_in(r, 2);
        if (config->dynamic_loss_scale) config->growth_interval = 2;
    }
}

static o8_options draw_options(rng *r, o8_dtype dtype) {
    o8_options options = variant_options(random_below(r, variant_count));
    options.maximize = one_in(r, 4);
    if (one_in(r, 2)) {
        options.weight_decay = 0.1;
        options.decoupled_weight_decay = one_in(r, 2);
    }
    if (one_in(r, 4)) options.percentile_clipping = random_below(r, 100);
    if (dtype != O8_F64) options.state_bits = one_in(r, 4) ? 32 : one_in(r, 4) ? 0 : 8;
    if (dtype != O8_F64 && options.state_bits != 32 && one_in(r, 3))
        options.codec = O8_CODEC_DYNAMIC;
    if (dtype_bytes(dtype) == 2) options.rounding = random_below(r, O8_ROUND_MASTER + 1);
    return options;
}

static o8_tensor draw_tensor(rng *r, bool large) {
    static const o8_dtype dtypes[] = {O8_F32, O8_F32, O8_BF16, O8_BF16, O8_F16, O8_F16, O8_F64};
    static const int lengths[] = {0, 1, 7, 16, 100, 255, 256, 257, 512, 777, 1024, 4097};
    o8_dtype dtype = PICK(r, dtypes); /* one draw a statement, since C fixes no order within one */
    o8_tensor tensor = shaped(dtype, 1, PICK(r, lengths));
    if (large || one_in(r, 3)) tensor.row_length = 1 + random_below(r, 1500);
    tensor.rows = 1 + random_below(r, 4);
    if (large) tensor.rows += 250000 / tensor.row_length;
    if (tensor.dtype != O8_F64 && one_in(r, 2)) tensor.grad_dtype = random_below(r, O8_F64);
    if (one_in(r, 4)) tensor.id = random_bits(r);
    return tensor;
}

scenario scenario_new(o8_device device, api_level level, int seed, bool large) {
    scenario s = {rig_on(device, level), {(uint64_t)seed}, {0}};
    rng *r = &s.random;
    draw_config(r, &s.rig->config);
    int count = 1 + random_below(r, SCENARIO_TENSORS);
    for (int i = 0; i < count; i++) {
        bool aligned = one_in(r, 2);
        s.rig->weight_offset = aligned ? 0 : random_below(r, 9);
        s.rig->grad_offset = aligned ? 0 : random_below(r, 9);
        o8_tensor tensor = draw_tensor(r, large && i == count / 2);
        const slot *added = rig_add(s.rig, draw_options(r, tensor.dtype), tensor);
        double weight_scale = one_in(r, 8) ? 0 : power_of_ten(random_below(r, 9) - 6);
        slot_randomize(added, r, weight_scale);
        s.grad_scales[i] = draw_scale(r);
    }
    return s;
}

/* A stretch of zeros or of another scale, and sometimes one extreme element. */
static void roughen(rng *r, array grad) {
    static const double extremes[] = {NAN, INFINITY, -INFINITY, 3e38, -1.8e19, 1e-40, -0.0};
    int first = random_below(r, (int)grad.size);
    array stretch = array_slice(grad, first, random_below(r, (int)grad.size - first + 1));
    if (one_in(r, 3)) array_randomize(stretch, r, one_in(r, 2) ? 0 : draw_scale(r));
    if (one_in(r, 6)) array_put(grad, first, PICK(r, extremes));
}

void scenario_draw(scenario *s) {
    for (size_t i = 0; i < s->rig->count; i++) {
        slot *t = s->rig->slots[i];
        t->tensor.grad = one_in(&s->random, 12) ? NULL : t->grad.data;
        array_randomize(t->grad, &s->random, s->grad_scales[i]);
        if (t->grad.size) roughen(&s->random, t->grad);
    }
}

rig *scenario_run(scenario s) {
    for (int step = 0; step < SCENARIO_STEPS; step++) {
        scenario_draw(&s);
        rig_step(s.rig);
    }
    return s.rig;
}

uint64_t digest_of_fixed_runs(o8_device device) {
    rig *twins = rig_on(device, HANDLE);
    for (int i = 0; i < 2; i++) slot_fill(rig_add_flat(twins, plain_adamw(), O8_BF16), 1);
    rig_run(twins, 1, 20);
    uint64_t digest = digest_snapshot(0, take_snapshot(twins, EVERYTHING));
    for (int seed = 0; seed < 300; seed++) {
        describe_case("seed %d", seed);
        const rig *r = scenario_run(scenario_new(device, CORE, seed, seed == 0));
        digest = digest_snapshot(digest, take_snapshot(r, EVERYTHING));
        require_intact_guards();
        release_all();
    }
    return digest;
}
