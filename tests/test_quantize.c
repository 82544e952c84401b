/* Blockwise quantization on its own. Row numbers run over the four formats. */
#include "support/rig.h"

enum { FORMAT_COUNT = 4, CODES = 256 };

static o8_quantized new_quantized(o8_device device, int format, int64_t size) {
    o8_quantized q = o8_make_quantized(format / 2 % 2, format % 2, size);
    describe_case("%s, %s", q.codec ? "dynamic" : "adaptive", q.is_signed ? "signed" : "unsigned");
    q.codes = device_alloc(device, (size_t)size, (size_t)size % 4);
    q.scales = device_alloc(device, o8_quantized_scale_bytes(&q), 4);
    return q;
}

static o8_quantized quantize(int format, array values) {
    o8_quantized q = new_quantized(values.device, format, values.size);
    REQUIRE_OK(o8_quantize(values.device, values.data, values.dtype, &q, NULL, NULL));
    return q;
}

static array dequantize(o8_device device, const o8_quantized *q, o8_dtype dtype) {
    array values = array_new(device, dtype, q->size, 1);
    REQUIRE_OK(o8_dequantize(device, q, values.data, dtype, NULL));
    return values;
}

/* Over three decades below `scale`, with some zeros. */
static array sample(o8_device device, int format, o8_dtype dtype, int size, double scale) {
    rng noise = {21};
    double *values = host_alloc((size_t)size * sizeof *values);
    for (int i = 0; i < size; i++) {
        values[i] = i % 17 == 5 ? 0 : scale * pow(1000, -fabs(random_signed(&noise)));
        if (format % 2 && one_in(&noise, 2)) values[i] = 0 - values[i];
    }
    array a = array_new(device, dtype, size, size % 3);
    array_write(a, values);
    return a;
}

/* What each code stands for under the first block's scales. Overwrites the codes. */
static array decode_all_codes(const o8_quantized *q) {
    uint8_t codes[CODES];
    for (int code = 0; code < CODES; code++) codes[code] = (uint8_t)code;
    device_write(test_device, q->codes, codes, sizeof codes);
    return dequantize(test_device, q, O8_F32);
}

/* Dettmers et al. 2022: seven decades, each cut evenly into twice the parts of the one below. */
static void dynamic_map(bool is_signed, double map[CODES]) {
    int zero = is_signed ? 127 : 0, rank = 1;
    map[zero] = 0;
    map[CODES - 1] = 1;
    for (int decade = 0; decade < 7; decade++) {
        int parts = (is_signed ? 1 : 2) << decade;
        for (int k = 0; k < parts; k++, rank++) {
            map[zero + rank] = pow(10, decade - 6) * (0.1 + 0.9 * (k + 0.5) / parts);
            if (is_signed) map[zero - rank] = -map[zero + rank];
        }
    }
}

START_TEST(the_dynamic_maps_are_frozen) {
    static const double landmarks[2][4] = {{0, 3.25e-7, 0.103515625, 0.996484375},
                                           {-0.99296875, -0.97890625, 0, 0.99296875}};
    static const int landmark_codes[] = {0, 1, 127, 254};
    o8_quantized q = new_quantized(test_device, 2 + _i, CODES);
    REQUIRE_EQUAL(o8_quantized_scale_bytes(&q), sizeof(float));
    array_fill((array){test_device, O8_F32, 1, q.scales}, 1);
    array decoded = decode_all_codes(&q);
    const double *values = array_read(decoded);
    const uint8_t *again = device_fetch(test_device, quantize(2 + _i, decoded).codes, CODES);
    double map[CODES];
    dynamic_map(q.is_signed, map);
    for (int code = 0; code < CODES; code++) {
        REQUIRE_NEAR(values[code], map[code], 4 * 0x1p-23);
        REQUIRE_TRUE(code == 0 || values[code] > values[code - 1]);
        REQUIRE_EQUAL(again[code], code);
    }
    for (int k = 0; k < COUNT(landmark_codes); k++)
        REQUIRE_NEAR(values[landmark_codes[k]], landmarks[_i][k], 4 * 0x1p-23);
    REQUIRE_EQUAL(values[CODES - 1], 1);
}
END_TEST

START_TEST(each_value_gets_the_nearest_code) {
    array input = sample(test_device, _i, O8_F32, CODES, 3);
    o8_quantized q = quantize(_i, input);
    const double *values = array_read(input);
    const double *decoded = array_read(dequantize(test_device, &q, O8_F32));
    const double *grid = array_read(decode_all_codes(&q));
    /* The adaptive codes are nearest along their own curve, which is not quite linear. */
    double slack = q.codec == O8_CODEC_DYNAMIC ? 0.501 : 0.6;
    for (int i = 0; i < CODES; i++) {
        double below = -INFINITY, above = INFINITY;
        for (int code = 0; code < CODES; code++) {
            if (grid[code] <= values[i]) below = fmax(below, grid[code]);
            if (grid[code] >= values[i]) above = fmin(above, grid[code]);
        }
        REQUIRE(decoded[i] == below || decoded[i] == above, "%g became %g", values[i], decoded[i]);
        REQUIRE_AT_MOST(fabs(decoded[i] - values[i]), slack * (above - below));
    }
}
END_TEST

START_TEST(any_size_type_and_scale_round_trips) {
    static const int sizes[] = {1, 255, 257, 4097, 70000};
    static const double scales[] = {1, 1e-30, 1e30};
    for (int k = 0; k < COUNT(sizes) * O8_F64; k++) {
        o8_dtype dtype = k % O8_F64;
        int size = sizes[k / O8_F64];
        double scale = dtype == O8_F16 ? 100 : scales[k / O8_F64 % COUNT(scales)];
        array input = sample(test_device, _i, dtype, size, scale);
        o8_quantized q = quantize(_i, input);
        array wide = dequantize(test_device, &q, O8_F32);
        REQUIRE_AT_MOST(relative_error(wide, array_read(input), NULL), 0.02);
        array rounded = array_new(cpu_device, dtype, size, 0);
        array_write(rounded, array_read(wide));
        REQUIRE_TRUE(same_bits(dequantize(test_device, &q, dtype), rounded));

        for (o8_isa isa = O8_ISA_PORTABLE; isa <= O8_ISA_NEON; isa++) {
            o8_device other = {.isa = isa, .threads = 3};
            if (o8_device_check(other, NULL) != O8_OK) continue;
            o8_quantized p = quantize(_i, sample(other, _i, dtype, size, scale));
            size_t bytes = o8_quantized_scale_bytes(&q);
            REQUIRE_TRUE(
                !memcmp(p.codes, device_fetch(test_device, q.codes, (size_t)size), (size_t)size));
            REQUIRE_TRUE(!memcmp(p.scales, device_fetch(test_device, q.scales, bytes), bytes));
            REQUIRE_TRUE(same_bits(dequantize(other, &p, O8_F32), wide));
        }
    }
}
END_TEST

START_TEST(zero_stays_zero_and_positive_stays_positive) {
    array input = array_new(test_device, O8_F32, 600, 0);
    array_write(array_slice(input, 0, 3), (const double[]){1e38, 1e-30, -0.0});
    array_put(input, 599, 0x1p-110);
    o8_quantized q = quantize(_i, input), fresh = new_quantized(test_device, _i, 600);
    array decoded = dequantize(test_device, &q, O8_F32);
    REQUIRE_NEAR(array_at(decoded, 0), 1e38, 0.01);
    REQUIRE_TRUE(array_is_finite(decoded));
    REQUIRE_TRUE(q.is_signed || (array_at(decoded, 1) > 0 && array_at(decoded, 599) > 0));
    REQUIRE_ALL_NEAR(array_slice(decoded, 2, 597), 0, 0);
    REQUIRE_ALL_NEAR(dequantize(test_device, &fresh, O8_F32), 0, 0);
}
END_TEST

START_TEST(values_without_a_code_are_refused_or_counted) {
    static const double bad[] = {NAN, INFINITY, -INFINITY, 0x1p127, -1};
    array input = array_new(test_device, O8_F32, 600, 0);
    uint64_t *rejected = device_alloc(test_device, sizeof *rejected, 0);
    for (int k = 0; k < COUNT(bad) - _i % 2; k++) {
        array_fill(input, 2);
        array_put(input, 599, bad[k]);
        o8_quantized q = new_quantized(test_device, _i, 600);
        REQUIRE_REFUSED(o8_quantize(test_device, input.data, O8_F32, &q, NULL, NULL), "values");
        REQUIRE_ALL_NEAR(dequantize(test_device, &q, O8_F32), 0, 0);
        REQUIRE_OK(o8_quantize(test_device, input.data, O8_F32, &q, rejected, NULL));
        array decoded = dequantize(test_device, &q, O8_F32);
        REQUIRE_ALL_NEAR(array_slice(decoded, 0, 599), 2, 0.01);
        REQUIRE_EQUAL(array_at(decoded, 599), 0);
        REQUIRE_EQUAL(*(uint64_t *)device_fetch(test_device, rejected, sizeof *rejected), k + 1);
    }
}
END_TEST

#define QUANTIZED(field, value) SETTING(o8_quantized, field, value)

START_TEST(descriptions_are_checked) {
    static const setting changes[] = {QUANTIZED(struct_size, 0), QUANTIZED(codec, 2),
                                      QUANTIZED(size, -1),       QUANTIZED(codes, 0),
                                      QUANTIZED(scales, 0),      QUANTIZED(scales, 4098)};
    o8_quantized good = new_quantized(test_device, _i, 10),
                 empty = o8_make_quantized(good.codec, true, 0);
    char *values = array_new(test_device, O8_F64, 10, 0).data;
    for (int k = 0; k < COUNT(changes); k++) {
        o8_quantized bad = good;
        apply_setting(&bad, &changes[k]);
        REQUIRE_REFUSED(o8_quantize(test_device, values, O8_F32, &bad, NULL, NULL),
                        changes[k].field);
        REQUIRE_REFUSED(o8_dequantize(test_device, &bad, values, O8_F32, NULL), changes[k].field);
        if (k < 3) REQUIRE_EQUAL(o8_quantized_scale_bytes(&bad), 0);
    }
    REQUIRE_REFUSED(o8_quantize(test_device, values, O8_F64, &good, NULL, NULL), "dtype");
    REQUIRE_REFUSED(o8_quantize(test_device, NULL, O8_F32, &good, NULL, NULL), "values");
    REQUIRE_REFUSED(o8_dequantize(test_device, &good, values + 1, O8_F32, NULL), "values");
    REQUIRE_REFUSED(o8_dequantize(test_device, NULL, values, O8_F32, NULL), "quantized");
    REQUIRE_REFUSED(o8_dequantize(test_device, &good, good.scales, O8_F32, NULL), "overlap");
    REQUIRE_OK(o8_quantize(test_device, NULL, O8_F32, &empty, NULL, NULL));
    REQUIRE_OK(o8_dequantize(test_device, &empty, NULL, O8_F32, NULL));
}
END_TEST

SUITE(quantize) {
    add_test(suite, the_dynamic_maps_are_frozen, 2, QUICK);
    add_test(suite, each_value_gets_the_nearest_code, FORMAT_COUNT, QUICK);
    add_test(suite, any_size_type_and_scale_round_trips, FORMAT_COUNT, QUICK);
    add_test(suite, zero_stays_zero_and_positive_stays_positive, FORMAT_COUNT, QUICK);
    add_test(suite, values_without_a_code_are_refused_or_counted, FORMAT_COUNT, QUICK);
    add_test(suite, descriptions_are_checked, FORMAT_COUNT, QUICK);
}
