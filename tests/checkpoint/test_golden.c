/* A stored checkpoint of each format version still loads, and decodes to the values recorded beside
 * it. With O8_TEST_WRITE_GOLDEN=FOLDER the latest pair is first made there, from a fresh run. */
#include "common.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

/* Between them, every code, dtype and part. */
static const struct {
    const char *name;
    o8_rule rule;
    o8_dtype dtype;
    int64_t rows, row_length;
    settings changes;
} tensors[] = {
    {"adamw.weight", O8_ADAMW, O8_F32, 2, 260, {OPTION(beta2, 0.95)}},
    {"dynamic", O8_ADAM, O8_BF16, 3, 90, {OPTION(codec, O8_CODEC_DYNAMIC)}},
    {"amsgrad",
     O8_ADAMW,
     O8_F16,
     1,
     40,
     {OPTION(amsgrad, true), OPTION(rounding, O8_ROUND_RESIDUAL16)}},
    {"rmsprop", O8_RMSPROP, O8_F32, 1, 40, {OPTION(centered, true), OPTION(momentum, 0.9)}},
    {"sgd", O8_SGD, O8_BF16, 1, 40, {OPTION(momentum, 0.9), OPTION(rounding, O8_ROUND_RESIDUAL8)}},
    {"lion", O8_LION, O8_F32, 1, 40, {OPTION(percentile_clipping, 50)}},
    {"ademamix", O8_ADEMAMIX, O8_F32, 1, 40, {OPTION(alpha_warmup, 100)}},
    {"odd/\"\\\n\x1b[2J\xc3\xa9", O8_LAMB, O8_F32, 2, 3, {OPTION(min_8bit_size, 4096)}},
    {NULL, O8_ADAGRAD, O8_F64, 1, 5, {{0}}},
};

static rig *golden_rig(bool as_saved) {
    rig *r = rig_new(HANDLE);
    if (as_saved) {
        r->config.seed = UINT64_MAX;
        r->config.dynamic_loss_scale = true;
        r->config.growth_interval = 2;
    }
    for (int i = 0; i < COUNT(tensors); i++) {
        o8_options options = o8_default_options(tensors[i].rule);
        options.min_8bit_size = 0;
        apply_settings(&options, tensors[i].changes);
        add_named(r, tensors[i].name, as_saved ? options : plain_adamw(),
                  shaped(tensors[i].dtype, tensors[i].rows, tensors[i].row_length));
    }
    return r;
}

/* Samples to read, and a digest of all. */
static json_t *describe_values(array a) {
    const double *values = array_read(a);
    uint64_t digest = 0;
    for (int64_t i = 0; i < a.size; i++) {
        uint64_t bits = 0;
        memcpy(&bits, &values[i], sizeof bits);
        digest = random_bits(&(rng){digest ^ bits});
    }
    return json_pack("{s:f,s:f,s:I}", "first", values[0], "last", values[a.size - 1], "digest",
                     (json_int_t)(digest >> 12));
}

static json_t *describe_slot(const slot *s) {
    json_t *arrays = json_object();
    for (int i = 0; i < s->state.count; i++) {
        array plain = {test_device, O8_F64, s->weight.size, s->state.values[i].data};
        json_object_set_new(
            arrays, s->state.names[i],
            describe_values(s->state.bits == 64 ? plain : slot_state(s, s->state.names[i])));
    }
    if (s->state.residual.bytes) {
        array_fill(s->weight, 1);
        json_object_set_new(arrays, "residual", describe_values(slot_master(s)));
    }
    if (s->state.history.bytes)
        json_object_set_new(
            arrays, "history",
            describe_values((array){test_device, O8_F64, 5, s->state.history.data}));
    return json_pack("{s:s?,s:s,s:f,s:i,s:I,s:o}", "name", s->tensor.name, "rule",
                     o8_rule_name(s->options.rule), "beta2", s->options.beta2, "bits",
                     s->state.bits, "step", (json_int_t)slot_header(s).step, "arrays", arrays);
}

static void release_json(void *json) { json_decref(json); }

static json_t *describe(const rig *r) {
    json_t *slots = json_array();
    for (size_t i = 0; i < r->count; i++) json_array_append_new(slots, describe_slot(r->slots[i]));
    char seed[24];
    (void)snprintf(seed, sizeof seed, "%" PRIu64, r->config.seed);
    o8_step_state step = rig_step_state(r);
    json_t *all = json_pack("{s:s,s:f,s:I,s:o}", "seed", seed, "loss_scale", step.loss_scale,
                            "skipped_steps", (json_int_t)step.skipped_steps, "tensors", slots);
    release_later(release_json, all);
    return all;
}

static void make_golden(const char *file, const char *values) {
    rig *r = golden_rig(true);
    for (size_t i = 0; i < r->count; i++) slot_randomize(r->slots[i], &(rng){i}, 1);
    rig_run(r, INFINITY, 1);
    rig_run_noisy(r, &(rng){5}, 1000, 5);
    REQUIRE_OK(o8_optimizer_save(r->handle, file, NULL));
    REQUIRE_EQUAL(json_dump_file(describe(r), values, JSON_INDENT(1)), 0);
}

static const char *const versions[][2] = {{"v1.safetensors", "v1.json"},
                                          {"v2.safetensors", "v2.json"}};

START_TEST(each_version_loads) {
    bool is_latest = _i == COUNT(versions) - 1;
    const char *fresh = is_latest ? getenv("O8_TEST_WRITE_GOLDEN") : NULL;
    const char *foreign = is_latest ? getenv("O8_TEST_READ_GOLDEN") : NULL; /* another system's */
    const char *folder = fresh ? fresh : foreign ? foreign : GOLDEN_FOLDER;
    const char *file = path_in(folder, versions[_i][0]), *values = path_in(folder, versions[_i][1]);
    if (fresh) make_golden(file, values);
    rig *r = golden_rig(false);
    load(r, file, false);
    json_t *recorded = json_load_file(values, 0, NULL), *decoded = describe(r);
    release_later(release_json, recorded);
    for (int i = 0; i < COUNT(tensors); i++)
        REQUIRE(json_equal(json_array_get(json_object_get(recorded, "tensors"), (size_t)i),
                           json_array_get(json_object_get(decoded, "tensors"), (size_t)i)),
                "tensor %d decodes to other values: stored state has changed its meaning", i);
    REQUIRE_TRUE(json_equal(recorded, decoded));
    for (size_t i = 0; i < r->count; i++) REQUIRE_EQUAL(r->slots[i]->tensor.id, 0);
    o8_checkpoint *checkpoint = NULL;
    o8_checkpoint_summary summary;
    REQUIRE_OK(o8_checkpoint_open(&checkpoint, file));
    REQUIRE_OK(o8_checkpoint_summarize(checkpoint, &summary));
    o8_checkpoint_close(checkpoint);
    REQUIRE_EQUAL(summary.format_version, _i + 1);
    rig_run(r, 1, 1);
}
END_TEST

/* Release 0.1.0 gave these 32 bits. It saved them after 3 steps with the gradients 1 + i % 7. */
static rig *shards_with_short_rows(void) {
    rig *r = rig_new(HANDLE);
    o8_tensor flat = shaped(O8_F32, 700, 1), table = shaped(O8_F32, 9, 64);
    flat.first_row = 1001;
    flat.global_rows = 5000;
    table.first_row = 3;
    table.global_rows = 1000000;
    add_named(r, "flat", plain_adamw(), flat);
    add_named(r, "table", plain_adamw(), table);
    return r;
}

START_TEST(shards_of_version_1_keep_their_width_or_convert) {
    bool convert = _i;
    rig *first = shards_with_short_rows(), *r = shards_with_short_rows();
    load(first, path_in(GOLDEN_FOLDER, "v1-shards.safetensors"), convert);
    load(r, saved(first), false);
    for (size_t k = 0; k < r->count; k++) {
        const slot *s = r->slots[k];
        REQUIRE_EQUAL(s->state.bits, convert ? 8 : 32);
        REQUIRE_EQUAL(slot_header(s).step, 3);
        const double *means = array_read(slot_state(s, "exp_avg"));
        const double *squares = array_read(slot_state(s, "exp_avg_sq"));
        double tolerance = convert ? 0.02 : 1e-4;
        for (int64_t i = 0; i < s->weight.size; i++) {
            double grad = (double)(1 + i % 7);
            REQUIRE_NEAR(means[i], grad * (1 - pow(0.9, 3)), tolerance);
            REQUIRE_NEAR(squares[i], grad * grad * (1 - pow(0.999, 3)), tolerance);
        }
    }
    rig_run(r, 1, 1);
}
END_TEST

SUITE(golden) {
    add_test(suite, each_version_loads, COUNT(versions), QUICK);
    add_test(suite, shards_of_version_1_keep_their_width_or_convert, 2, QUICK);
}
