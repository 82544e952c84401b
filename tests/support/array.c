#include "array.h"

#include "harness.h"
#include "memory.h"

/* Transfers go through a buffer of this many elements, so that huge arrays need no host copy. */
enum { CHUNK = 1 << 16 };

static union {
    uint16_t half[CHUNK];
    float single[CHUNK];
    double full[CHUNK];
} staging;

typedef union float_bits {
    float value;
    uint32_t bits;
} float_bits;

size_t dtype_bytes(o8_dtype dtype) { return dtype == O8_F64 ? 8 : dtype == O8_F32 ? 4 : 2; }

const char *dtype_name(o8_dtype dtype) {
    static const char *const names[] = {"f32", "bf16", "f16", "f64"};
    return names[dtype];
}

static uint16_t drop_bits(uint32_t bits, int count) {
    return (uint16_t)((bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count);
}

static uint16_t to_half(o8_dtype dtype, float value) {
    if (isnan(value)) return 0x7fff;
    if (dtype == O8_BF16) return drop_bits((float_bits){value}.bits, 16);
    float_bits magnitude = {fabsf(value)};
    uint16_t sign = signbit(value) ? 0x8000 : 0;
    if (magnitude.value >= 65520) return sign | 0x7c00;
    if (magnitude.value < 0x1p-14f) return sign | (uint16_t)rintf(magnitude.value * 0x1p24f);
    return sign | drop_bits(magnitude.bits - ((127u - 15) << 23), 13);
}

static double from_half(o8_dtype dtype, uint16_t bits) {
    if (dtype == O8_BF16) return (float_bits){.bits = (uint32_t)bits << 16}.value;
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double magnitude =
        exponent ? (1024 + fraction) * 0x1p-25 * (1u << exponent) : fraction * 0x1p-24;
    if (exponent == 31) magnitude = fraction ? NAN : INFINITY;
    return bits >> 15 ? -magnitude : magnitude;
}

static void stage(o8_dtype dtype, int64_t i, double value) {
    switch (dtype) {
    case O8_F64: staging.full[i] = value; break;
    case O8_F32: staging.single[i] = (float)value; break;
    default: staging.half[i] = to_half(dtype, (float)value);
    }
}

static double staged(o8_dtype dtype, int64_t i) {
    if (dtype == O8_F64) return staging.full[i];
    return dtype == O8_F32 ? staging.single[i] : from_half(dtype, staging.half[i]);
}

double round_to(o8_dtype dtype, double value) {
    stage(dtype, 0, value);
    return staged(dtype, 0);
}

array array_new(o8_device device, o8_dtype dtype, int64_t size, int offset) {
    array a = {device, dtype, size, NULL};
    a.data = device_alloc(device, array_bytes(a), (size_t)offset * dtype_bytes(dtype));
    return a;
}

array array_unwritten(o8_device device, o8_dtype dtype, int64_t size, int offset) {
    array a = {device, dtype, size, NULL};
    a.data = device_alloc_unwritten(device, array_bytes(a), (size_t)offset * dtype_bytes(dtype));
    return a;
}

array scalar_new(double value) {
    array a = array_new(test_device, O8_F32, 1, 0);
    array_fill(a, value);
    return a;
}

array array_slice(array a, int64_t first, int64_t size) {
    return (array){a.device, a.dtype, size, (char *)a.data + (size_t)first * dtype_bytes(a.dtype)};
}

size_t array_bytes(array a) { return (size_t)a.size * dtype_bytes(a.dtype); }

static array chunk_at(array a, int64_t first) {
    return array_slice(a, first, a.size - first < CHUNK ? a.size - first : CHUNK);
}

static void upload(array chunk) {
    device_write(chunk.device, chunk.data, &staging, array_bytes(chunk));
}

void array_write(array a, const double *values) {
    for (int64_t first = 0; first < a.size; first += CHUNK) {
        array chunk = chunk_at(a, first);
        for (int64_t i = 0; i < chunk.size; i++) stage(a.dtype, i, values[first + i]);
        upload(chunk);
    }
}

void array_fill(array a, double value) {
    for (int64_t i = 0; i < a.size && i < CHUNK; i++) stage(a.dtype, i, value);
    for (int64_t first = 0; first < a.size; first += CHUNK) upload(chunk_at(a, first));
}

void array_put(array a, int64_t index, double value) {
    array_fill(array_slice(a, index, 1), value);
}

void array_randomize(array a, rng *r, double scale) {
    for (int64_t first = 0; first < a.size; first += CHUNK) {
        array chunk = chunk_at(a, first);
        for (int64_t i = 0; i < chunk.size; i++) stage(a.dtype, i, scale * random_signed(r));
        upload(chunk);
    }
}

void array_read_into(array a, double *values) {
    for (int64_t first = 0; first < a.size; first += CHUNK) {
        array chunk = chunk_at(a, first);
        device_read(a.device, &staging, chunk.data, array_bytes(chunk));
        for (int64_t i = 0; i < chunk.size; i++) values[first + i] = staged(a.dtype, i);
    }
}

double *array_read(array a) {
    double *values = host_alloc((size_t)a.size * sizeof *values);
    array_read_into(a, values);
    return values;
}

double array_at(array a, int64_t index) {
    double value = NAN;
    array_read_into(array_slice(a, index, 1), &value);
    return value;
}

double array_mean(array a) {
    const double *values = array_read(a);
    double sum = 0;
    for (int64_t i = 0; i < a.size; i++) sum += values[i];
    return sum / (double)a.size;
}

bool array_is_finite(array a) { return a.size == 0 || isfinite(array_mean(a)); }

bool same_bits(array a, array b) {
    size_t bytes = array_bytes(a);
    if (bytes != array_bytes(b)) return false;
    return !memcmp(device_fetch(a.device, a.data, bytes), device_fetch(b.device, b.data, bytes),
                   bytes);
}

double distance(const double *a, const double *b, int64_t size) {
    double sum = 0;
    for (int64_t i = 0; i < size; i++) {
        double gap = a[i] - (b ? b[i] : 0);
        sum += gap * gap;
    }
    return sqrt(sum);
}

double relative_error(array actual, const double *expected, const double *origin) {
    return distance(array_read(actual), expected, actual.size) /
           distance(expected, origin, actual.size);
}

void require_all_near(const char *file, int line, const char *what, array a, double expected,
                      double tolerance) {
    const double *values = array_read(a);
    for (int64_t i = 0; i < a.size; i++)
        require_near(file, line, what, values[i], expected, tolerance);
}
