/* State to and from fp32. */
#include "support/snapshot.h"

static const struct {
    const char *name;
    settings changes;
    double tolerance;
} formats[] = {
    {"32-bit", {OPTION(state_bits, 32)}, 0},
    {"adaptive", {OPTION(state_bits, 8)}, 0.02},
    {"dynamic", {OPTION(state_bits, 8), OPTION(codec, O8_CODEC_DYNAMIC)}, 0.02},
};

static rig *fresh(o8_device device, int index, int format) {
    rig *r = rig_on(device, index % LEVEL_COUNT);
    o8_options options = variant_options(index);
    apply_settings(&options, formats[format].changes);
    rig_add(r, options, shaped(O8_F32, 3, 300));
    return r;
}

/* Trains with 32-bit state, and hands the result to an optimizer of the given format. */
static rig *import_trained_state(o8_device device, int index, int format, rig **source) {
    *source = fresh(device, index, 0);
    const slot *from = (*source)->slots[0];
    slot_fill(from, 0.1);
    rig_run_noisy(*source, &(rng){11}, 1, 10);
    const float *values[O8_MAX_STATES] = {NULL};
    for (int i = 0; i < from->state.count; i++)
        values[i] = slot_state(from, from->state.names[i]).data;
    rig *r = fresh(device, index, format);
    REQUIRE_OK(o8_state_from_f32(device, &r->slots[0]->param, values, 10, NULL));
    restore_snapshot(r, take_snapshot(*source, WEIGHTS));
    return r;
}

START_TEST(imported_state_decodes_and_trains_on) {
    int index = _i / COUNT(formats), format = _i % COUNT(formats);
    describe_case("%s, %s", variants[index].name, formats[format].name);
    rig *source, *cpu_source, *r = import_trained_state(test_device, index, format, &source);
    const rig *portable =
        import_trained_state((o8_device){.isa = O8_ISA_PORTABLE}, index, format, &cpu_source);
    REQUIRE_MATCHES(r, take_snapshot(portable, STATE));

    const slot *s = r->slots[0], *original = source->slots[0];
    REQUIRE_EQUAL(slot_header(s).step, 10);
    for (int i = 0; i < s->state.count; i++) {
        array decoded = slot_state(s, s->state.names[i]);
        const double *expected = array_read(slot_state(original, s->state.names[i]));
        REQUIRE_AT_MOST(relative_error(decoded, expected, NULL), formats[format].tolerance);
        REQUIRE_TRUE(same_bits(decoded, slot_state(portable->slots[0], s->state.names[i])));
    }
    const double *start = array_read(s->weight);
    rig_run_noisy(source, &(rng){12}, 1, 5);
    rig_run_noisy(r, &(rng){12}, 1, 5);
    /* One flipped sign is a large part of five of Lion's steps. */
    double allowed = formats[format].tolerance * (s->options.rule == O8_LION ? 5 : 1.5);
    REQUIRE_AT_MOST(relative_error(s->weight, array_read(original->weight), start), allowed);
}
END_TEST

/* Imported moments may be far apart, as no run of this library would have left them. */
START_TEST(zero_and_extreme_moments_survive) {
    describe_case("%s", formats[_i].name);
    rig *r = fresh(test_device, 0, _i);
    const slot *s = r->slots[0];
    array square = array_new(test_device, O8_F32, 900, 0),
          average = array_new(test_device, O8_F32, 900, 0);
    array_write(array_slice(square, 0, 3), (const double[]){1e30, 1, 0});
    array_write(array_slice(average, 0, 3), (const double[]){-1e15, 0, 0});
    const float *values[O8_MAX_STATES] = {square.data, average.data};
    REQUIRE_OK(o8_state_from_f32(test_device, &s->param, values, 1, NULL));
    array decoded = slot_state(s, "exp_avg_sq");
    REQUIRE_NEAR(array_at(decoded, 0), 1e30, 1e-6);
    if (s->options.codec == O8_CODEC_DYNAMIC)
        REQUIRE_TRUE(array_at(decoded, 1) >= 1); /* it rounds up what it has no code for */
    else
        REQUIRE_NEAR(array_at(decoded, 1), 1, formats[_i].tolerance);
    REQUIRE_ALL_NEAR(array_slice(decoded, 2, 898), 0, 0);
    REQUIRE_NEAR(array_at(slot_state(s, "exp_avg"), 0), -1e15, 0.01);
    REQUIRE_ALL_NEAR(array_slice(slot_state(s, "exp_avg"), 1, 899), 0, 0);
}
END_TEST

START_TEST(bad_values_are_refused_before_writing) {
    static const struct {
        int state;
        double value;
    } cases[] = {{0, -1e-3}, {0, NAN}, {0, INFINITY}, {1, NAN}, {1, -INFINITY}};
    rig *r = fresh(test_device, 0, _i);
    const slot *s = r->slots[0];
    rig_run(r, 1, 1);
    const snapshot *before = take_snapshot(r, EVERYTHING);
    array arrays[] = {array_new(test_device, O8_F32, 900, 0),
                      array_new(test_device, O8_F32, 900, 0)};
    const float *values[O8_MAX_STATES] = {arrays[0].data, arrays[1].data};
    for (int k = 0; k < COUNT(cases); k++) {
        array_put(arrays[cases[k].state], 899, cases[k].value);
        REQUIRE_REFUSED(o8_state_from_f32(test_device, &s->param, values, 1, NULL), TENSOR_NAME);
        array_put(arrays[cases[k].state], 899, 0);
    }
    REQUIRE_REFUSED(o8_state_from_f32(test_device, &s->param, values, -1, NULL), "step");
    REQUIRE_REFUSED(o8_state_to_f32(test_device, &s->param,
                                    (float *[O8_MAX_STATES]){arrays[0].data, arrays[0].data}, NULL),
                    "overlap");
    values[1] = NULL;
    REQUIRE_REFUSED(o8_state_from_f32(test_device, &s->param, values, 1, NULL), "values");
    REQUIRE_REFUSED(o8_state_from_f32(test_device, &s->param, NULL, 1, NULL), "values");
    REQUIRE_REFUSED(o8_state_to_f32(test_device, &s->param, NULL, NULL), "values");
    REQUIRE_REFUSED(o8_state_to_f32(test_device, NULL, (float *const[O8_MAX_STATES]){0}, NULL),
                    "param");
    REQUIRE_REFUSED(o8_master_get(test_device, &s->param, NULL, NULL), "master");
    REQUIRE_REFUSED(o8_master_set(test_device, &s->param, NULL, NULL), "master");
    REQUIRE_REFUSED(o8_state_read_header(test_device, &s->state, NULL, NULL), "header");
    REQUIRE_MATCHES(r, before);
}
END_TEST

START_TEST(f64_has_no_fp32_form) {
    const slot *s = rig_add(rig_new(CORE), plain_adamw(), shaped(O8_F64, 1, 1));
    float *value = scalar_new(0).data, *out[O8_MAX_STATES] = {value, scalar_new(0).data};
    const float *in[O8_MAX_STATES] = {out[0], out[1]};
    REQUIRE_REFUSED(o8_state_to_f32(test_device, &s->param, out, NULL), TENSOR_NAME, "f64");
    REQUIRE_REFUSED(o8_state_from_f32(test_device, &s->param, in, 0, NULL), TENSOR_NAME, "f64");
    REQUIRE_REFUSED(o8_master_get(test_device, &s->param, value, NULL), TENSOR_NAME, "f64");
    REQUIRE_REFUSED(o8_master_set(test_device, &s->param, value, NULL), TENSOR_NAME, "f64");
}
END_TEST

SUITE(conversion) {
    add_test(suite, imported_state_decodes_and_trains_on, path_count() * COUNT(formats), QUICK);
    add_test(suite, zero_and_extreme_moments_survive, COUNT(formats), QUICK);
    add_test(suite, bad_values_are_refused_before_writing, COUNT(formats), QUICK);
    add_test(suite, f64_has_no_fp32_form, 1, QUICK);
}
