/* Which state a tensor gets, and how large it is. */
#include "support/rig.h"

#include <stdio.h>

static o8_state describe(o8_tensor tensor, o8_options options) {
    o8_state state;
    REQUIRE_OK(o8_state_describe(&state, &tensor, &options));
    return state;
}

static const struct {
    int64_t rows, row_length;
    settings options, tensor;
    int bits;
    int64_t blocked_rows;
} widths[] = {
    {1, 4095, {{0}}, {{0}}, 32, 1},
    {1, 4096, {{0}}, {{0}}, 8, 1},
    {16, 256, {{0}}, {{0}}, 8, 16},
    {64, 255, {{0}}, {{0}}, 8, 1},
    {1, 100, {OPTION(min_8bit_size, 100)}, {{0}}, 8, 1},
    {1, 100, {OPTION(state_bits, 8)}, {{0}}, 8, 1},
    {16, 256, {OPTION(state_bits, 32)}, {{0}}, 32, 1},
    {1, 100, {OPTION(state_bits, 32)}, {TENSOR(state_bits, 8)}, 8, 1},
    {16, 256, {OPTION(state_bits, 8)}, {TENSOR(state_bits, 32)}, 32, 1},
    {16, 256, {{0}}, {TENSOR(dtype, O8_F64), TENSOR(grad_dtype, O8_F64)}, 64, 1},
    {3, 1024, {{0}}, {TENSOR(first_row, 3), TENSOR(global_rows, 6)}, 8, 3},
    {64, 100, {{0}}, {TENSOR(global_rows, 128)}, 8, 1},
    {16, 100, {OPTION(state_bits, 8)}, {TENSOR(first_row, 1), TENSOR(global_rows, 17)}, 8, 1},
    {7, 1, {{0}}, {TENSOR(first_row, 1001), TENSOR(global_rows, 4096)}, 8, 1},
    {7, 1, {{0}}, {TENSOR(first_row, 1001), TENSOR(global_rows, 4095)}, 32, 1},
    {64, 100, {OPTION(state_bits, 8)}, {TENSOR(global_rows, 128)}, 8, 1},
};

START_TEST(width_and_blocking) {
    o8_options options = plain_adamw();
    o8_tensor tensor = shaped(O8_F32, widths[_i].rows, widths[_i].row_length);
    apply_settings(&options, widths[_i].options);
    apply_settings(&tensor, widths[_i].tensor);
    o8_state state = describe(tensor, options);
    REQUIRE_EQUAL(state.bits, widths[_i].bits);
    REQUIRE_EQUAL(state.rows, widths[_i].blocked_rows);
    REQUIRE_EQUAL(state.rows * state.row_length, tensor.rows * tensor.row_length);
    REQUIRE_EQUAL(state.values[0].bytes * 8, state.bits * tensor.rows * tensor.row_length);
}
END_TEST

START_TEST(arrays_of_each_rule) {
    o8_state state = describe(shaped(O8_F32, 1, FLAT_SIZE), variant_options(_i));
    char listing[128] = "";
    for (int i = 0, length = 0; i < state.count; i++)
        length += snprintf(listing + length, sizeof listing - (size_t)length, "%s%s:%zu",
                           i ? " " : "", state.names[i], state.values[i].bytes / FLAT_SIZE);
    ck_assert_str_eq(listing, variants[_i].arrays);
    REQUIRE_TRUE(state.residual.bytes == 0 && state.history.bytes == 0);
}
END_TEST

START_TEST(large_tensors_save_memory) {
    o8_options options = plain_adamw();
    options.codec = _i;
    o8_tensor tensor = shaped(O8_F32, 1024, 1024);
    o8_state narrow = describe(tensor, options);
    tensor.state_bits = 32;
    double saving = (double)describe(tensor, options).total_bytes / (double)narrow.total_bytes;
    report("%.3f times smaller", saving);
    REQUIRE_TRUE(saving >= 3.85 && narrow.codec == options.codec);
}
END_TEST

/* A flat buffer, a table and a LoRA matrix, each cut in three. */
static const int64_t short_rows[][2] = {{10000019, 1}, {1000000, 64}, {4096, 16}};

START_TEST(shards_with_short_rows_save_as_much) {
    int64_t rows = short_rows[_i][0] / 3, row_length = short_rows[_i][1];
    o8_tensor shard = shaped(O8_BF16, rows, row_length);
    shard.first_row = rows;
    shard.global_rows = short_rows[_i][0];
    double bytes = (double)describe(shard, plain_adamw()).total_bytes / (double)(rows * row_length);
    report("%.3f bytes a parameter", bytes);
    REQUIRE_AT_MOST(bytes, 2.04);
}
END_TEST

START_TEST(sizes_are_64_bit) {
    o8_state state = describe(shaped(O8_BF16, 1 << 20, 1 << 20), plain_adamw());
    REQUIRE_EQUAL(state.values[0].bytes, 0x1p40);
    REQUIRE_EQUAL(state.scales.bytes, 0x1p40 / O8_BLOCK_SIZE * 8);
}
END_TEST

START_TEST(binding_gives_each_buffer_its_own_place) {
    o8_options options = o8_default_options(O8_ADEMAMIX);
    options.rounding = O8_ROUND_RESIDUAL8;
    options.percentile_clipping = 5;
    o8_state state = describe(shaped(O8_BF16, 17, 257), options);
    char *memory = device_alloc(cpu_device, state.total_bytes, 8);
    REQUIRE_OK(o8_state_bind(&state, memory));
    const o8_buffer buffers[] = {state.header, state.values[0], state.values[1], state.values[2],
                                 state.scales, state.residual,  state.history};
    for (int k = 0; k < COUNT(buffers); k++) {
        char *data = buffers[k].data;
        REQUIRE_TRUE(buffers[k].bytes > 0 && (uintptr_t)data % 8 == 0);
        REQUIRE_TRUE(data >= memory && data + buffers[k].bytes <= memory + state.total_bytes);
        REQUIRE(!memchr(data, 1, buffers[k].bytes), "buffer %d overlaps another", k);
        memset(data, 1, buffers[k].bytes);
    }
    REQUIRE_EQUAL(state.residual.bytes, 17 * 257);
    REQUIRE_REFUSED(o8_state_bind(&state, memory + 4), "memory");
    REQUIRE_REFUSED(o8_state_bind(&state, NULL), "memory");
}
END_TEST

/* Blocks that crossed rows would give the first row's scale to the second. */
START_TEST(rows_share_no_scale) {
    array second_rows[2];
    for (int k = 0; k < 2; k++) {
        rig *r = rig_new(CORE);
        o8_options options = plain_adamw();
        options.codec = _i;
        const slot *s = rig_add(r, options, shaped(O8_F32, 16, 300));
        array_randomize(s->grad, &(rng){8}, 1);
        array_fill(array_slice(s->grad, 0, 300), k ? 1e6 : 0);
        for (int step = 0; step < 3; step++) rig_step(r);
        second_rows[k] = array_slice(s->weight, 300, 300);
    }
    REQUIRE_TRUE(same_bits(second_rows[0], second_rows[1]));
}
END_TEST

SUITE(layout) {
    add_test(suite, width_and_blocking, COUNT(widths), QUICK);
    add_test(suite, arrays_of_each_rule, path_count(), QUICK);
    add_test(suite, large_tensors_save_memory, 2, QUICK);
    add_test(suite, shards_with_short_rows_save_as_much, COUNT(short_rows), QUICK);
    add_test(suite, sizes_are_64_bit, 1, QUICK);
    add_test(suite, binding_gives_each_buffer_its_own_place, 1, QUICK);
    add_test(suite, rows_share_no_scale, 2, QUICK);
}
