/* Tensors split along their rows over several ranks. */
#include "support/rig.h"

enum { MAX_RANKS = 4, STEPS = 3, TENSORS = 2, SUMS = 2 * TENSORS, MAX_REDUCTIONS = 3 * STEPS };

typedef struct split {
    int row_length, rows[MAX_RANKS], ranks;
    int forced_bits, bits;
} split;

static const split splits[] = {
    {1024, {3, 3}, 2, 0, 8},        {512, {3, 3, 3, 0}, 4, 0, 8},  {300, {1, 13}, 2, 0, 8},
    {100, {15, 14, 14}, 3, 32, 32}, {1, {512, 256, 100}, 3, 8, 8}, {64, {40, 4, 21}, 3, 0, 8},
};

typedef struct job {
    split split;
    o8_options options;
    o8_dtype dtype;
    settings config;
    bool poisoned; /* the first rank meets a NaN in the second step */
    int64_t steps_before;
} job;

/* The ranks run one after another, so a reduction cannot wait for the others. All ranks are instead
 * run again from the start for each reduction, with the totals of the earlier ones known. */
typedef struct exchange {
    double totals[MAX_REDUCTIONS][SUMS];
    int known, calls;
} exchange;

static int replay_all_reduce(void *context, double *sums, size_t count, void *stream) {
    exchange *e = context;
    int call = e->calls++;
    if (count != SUMS || call >= MAX_REDUCTIONS || stream) return 1;
    array on_device = {test_device, O8_F64, SUMS, sums};
    if (call < e->known) array_write(on_device, e->totals[call]);
    for (int i = 0; i < SUMS && call == e->known; i++) e->totals[call][i] += array_at(on_device, i);
    return 0;
}

static int total_rows(const split *s) { return s->rows[0] + s->rows[1] + s->rows[2] + s->rows[3]; }

/* Writes a shard's part of values that are drawn for the whole tensor. */
static void draw_part(array to, int64_t first, uint64_t seed, double scale) {
    rng noise = {seed};
    for (int64_t i = 0; i < first; i++) random_bits(&noise);
    array_randomize(to, &noise, scale);
}

/* Without an exchange, runs the whole tensors. */
static rig *run_rank(const job *j, int first_row, int rows, exchange *e) {
    rig *r = rig_new(first_row % LEVEL_COUNT);
    apply_settings(&r->config, j->config);
    o8_tensor tensor = shaped(j->dtype, rows, j->split.row_length);
    tensor.state_bits = e ? j->split.forced_bits : j->split.bits;
    if (e) {
        e->calls = 0;
        r->config.all_reduce = replay_all_reduce;
        r->config.all_reduce_context = e;
        tensor.first_row = first_row;
        tensor.global_rows = total_rows(&j->split);
    }
    int64_t first = (int64_t)first_row * j->split.row_length;
    for (uint64_t k = 0; k < TENSORS; k++) {
        const slot *s = rig_add(r, k ? plain_adamw() : j->options, tensor);
        REQUIRE_EQUAL(s->state.bits, j->split.bits);
        draw_part(s->weight, first, k, 0.01);
        device_write(test_device, s->state.header.data, &j->steps_before, sizeof j->steps_before);
    }
    for (uint64_t step = 1; step <= STEPS; step++) {
        for (uint64_t k = 0; k < TENSORS; k++)
            draw_part(r->slots[k]->grad, first, 10 * step + k, (double)step);
        if (j->poisoned && step == 2 && first_row == 0) array_put(r->slots[1]->grad, 0, NAN);
        rig_step(r);
    }
    return r;
}

/* Returns the number of reductions. */
static int run_ranks(const job *j, rig **ranks) {
    exchange e = {0};
    do {
        for (int k = 0, first = 0; k < j->split.ranks; first += j->split.rows[k++])
            ranks[k] = run_rank(j, first, j->split.rows[k], &e);
    } while (e.known++ < e.calls);
    return e.calls;
}

/* Returns the number of reductions. */
static int require_same_as_unsplit(const job *j, double tolerance) {
    rig *ranks[MAX_RANKS] = {NULL};
    int reductions = run_ranks(j, ranks);
    const rig *whole = run_rank(j, 0, total_rows(&j->split), NULL);
    for (int k = 0; k < j->split.ranks; k++) {
        REQUIRE_NEAR(rig_step_state(ranks[k]).grad_norm, rig_step_state(whole).grad_norm, 1e-6);
        REQUIRE_EQUAL(rig_step_state(ranks[k]).skipped_steps, j->poisoned);
        for (int t = 0; t < TENSORS; t++) {
            const slot *part = ranks[k]->slots[t], *all = whole->slots[t];
            REQUIRE_EQUAL(slot_header(part).step, j->steps_before + STEPS - j->poisoned);
            int64_t first = part->tensor.first_row * part->tensor.row_length,
                    size = part->weight.size;
            for (int i = -1; i < part->state.count && size > 0; i++) {
                array actual = i < 0 ? part->weight : slot_state(part, part->state.names[i]);
                array expected = i < 0 ? all->weight : slot_state(all, all->state.names[i]);
                const double *values = array_read(array_slice(expected, first, size));
                REQUIRE_AT_MOST(relative_error(actual, values, NULL), tolerance);
            }
        }
    }
    return reductions;
}

static bool has_sums(o8_rule rule) {
    return rule == O8_STABLE_ADAMW || rule == O8_LAMB || rule == O8_LARS;
}

START_TEST(shards_get_the_bits_of_the_whole) {
    int index = _i / COUNT(splits);
    describe_case("%s, split %d", variants[index].name, _i % COUNT(splits));
    job j = {.split = splits[_i % COUNT(splits)], .options = variant_options(index)};
    bool sums = has_sums(j.options.rule);
    j.dtype = sums ? O8_F32 : O8_BF16;
    j.options.codec = _i % 2;
    /* In a tensor's first steps, rounding depends on the weights of a whole block. */
    if (j.split.bits == 32 && !sums) j.steps_before = 1024;
    REQUIRE_EQUAL(require_same_as_unsplit(&j, sums ? 1e-5 : 0), sums ? STEPS : 0);
}
END_TEST

/* With updates that small, it depends on those of 32 blocks. */
START_TEST(tiny_updates_get_them_from_cuts_between_tiles) {
    job j = {.split = {1024, {8, 16, 3}, 3, 0, 8}, .options = plain_adamw(), .dtype = O8_BF16};
    j.options.lr = 1e-7;
    REQUIRE_EQUAL(require_same_as_unsplit(&j, 0), 0);
}
END_TEST

static const split cuts_through_blocks[] = {{1, {1001, 0, 3, 3200}, 4, 0, 8},
                                            {100, {15, 14, 14}, 3, 0, 8}};

/* Its blocks start at its own first element, so it has other scales than the whole. */
START_TEST(a_shard_cut_anywhere_is_as_accurate_as_the_whole) {
    int index = _i / COUNT(cuts_through_blocks);
    describe_case("%s", variants[index].name);
    job j = {.split = cuts_through_blocks[_i % COUNT(cuts_through_blocks)],
             .options = variant_options(index),
             .dtype = O8_F32};
    job exact = j;
    exact.split.bits = 32;
    const slot *right = run_rank(&exact, 0, total_rows(&j.split), NULL)->slots[0];
    const slot *whole = run_rank(&j, 0, total_rows(&j.split), NULL)->slots[0];
    double error_of_whole = relative_error(whole->weight, array_read(right->weight), NULL);
    rig *ranks[MAX_RANKS] = {NULL};
    run_ranks(&j, ranks);
    double squares = 0, right_squares = 0;
    const double *expected = array_read(right->weight);
    for (int k = 0; k < j.split.ranks; k++) {
        array weight = ranks[k]->slots[0]->weight;
        const double *actual = array_read(weight);
        for (int64_t i = 0; i < weight.size; i++, expected++) {
            squares += (actual[i] - *expected) * (actual[i] - *expected);
            right_squares += *expected * *expected;
        }
    }
    REQUIRE_AT_MOST(sqrt(squares / right_squares), 1.5 * error_of_whole + 1e-6);
}
END_TEST

static const o8_rule clipped_rules[] = {O8_ADAMW, O8_STABLE_ADAMW, O8_LAMB, O8_LARS};

START_TEST(shards_clip_and_skip_together) {
    job j = {splits[_i % 2 ? 1 : 3],
             o8_default_options(clipped_rules[_i / 2]),
             O8_F32,
             {CONFIG(max_grad_norm, 30), CONFIG(loss_scale, 2)},
             _i % 2,
             0};
    describe_case("%s", o8_rule_name(j.options.rule));
    j.options.percentile_clipping = 10;
    REQUIRE_TRUE(require_same_as_unsplit(&j, 1e-5) >= STEPS);
}
END_TEST

START_TEST(a_failed_reduction_moves_no_weight) {
    rig *r = rig_new(_i);
    r->config.max_grad_norm = 1;
    r->config.all_reduce = replay_all_reduce;
    r->config.all_reduce_context = &(exchange){.calls = MAX_REDUCTIONS};
    const slot *s = rig_add_flat(r, plain_adamw(), O8_F32);
    array_fill(s->grad, 1);
    rig_prepare(r);
    REQUIRE_FAILS(rig_launch(r), O8_CALLBACK_FAILED, "all_reduce");
    REQUIRE_ALL_NEAR(s->weight, 0, 0);
    REQUIRE_EQUAL(slot_header(s).step, 0);
}
END_TEST

START_TEST(a_shard_takes_no_sums_alone) {
    rig *r = rig_new(_i);
    r->config.max_grad_norm = 1;
    o8_tensor shard = shaped(O8_F32, 3, 1024);
    shard.global_rows = 6;
    rig_add(r, plain_adamw(), shard);
    rig_prepare(r);
    REQUIRE_REFUSED(rig_launch(r), TENSOR_NAME, "all_reduce");
}
END_TEST

SUITE(sharding) {
    add_test(suite, shards_get_the_bits_of_the_whole, path_count() * COUNT(splits), QUICK);
    add_test(suite, tiny_updates_get_them_from_cuts_between_tiles, 1, QUICK);
    add_test(suite, a_shard_cut_anywhere_is_as_accurate_as_the_whole,
             path_count() * COUNT(cuts_through_blocks), QUICK);
    add_test(suite, shards_clip_and_skip_together, 2 * COUNT(clipped_rules), QUICK);
    add_test(suite, a_shard_takes_no_sums_alone, LEVEL_COUNT, QUICK);
    add_test(suite, a_failed_reduction_moves_no_weight, LEVEL_COUNT, QUICK);
}
