/* Typed device arrays, written and read as doubles. */
#ifndef O8_TESTS_ARRAY_H
#define O8_TESTS_ARRAY_H

#include "random.h"

#include <optim8/optim8.h>

typedef struct array {
    o8_device device;
    o8_dtype dtype;
    int64_t size;
    void *data;
} array;

size_t dtype_bytes(o8_dtype dtype);
const char *dtype_name(o8_dtype dtype);

/* The nearest value of the type, by way of fp32, with ties to even. */
double round_to(o8_dtype dtype, double value);

/* Zeros, starting `offset` elements past an aligned address. */
array array_new(o8_device device, o8_dtype dtype, int64_t size, int offset);

/* The same for an output: see device_alloc_unwritten(). */
array array_unwritten(o8_device device, o8_dtype dtype, int64_t size, int offset);

/* One fp32 value on the device under test. */
array scalar_new(double value);

array array_slice(array a, int64_t first, int64_t size);
size_t array_bytes(array a);

void array_write(array a, const double *values);
void array_fill(array a, double value);
void array_put(array a, int64_t index, double value);

/* Uniform in [-scale, scale). */
void array_randomize(array a, rng *r, double scale);

void array_read_into(array a, double *values);
double *array_read(array a);
double array_at(array a, int64_t index);
double array_mean(array a);
bool array_is_finite(array a);
bool same_bits(array a, array b);

/* The Euclidean distance; NULL stands for zeros. */
double distance(const double *a, const double *b, int64_t size);

/* distance(actual, expected) over distance(expected, origin). */
double relative_error(array actual, const double *expected, const double *origin);

/* Each element is within `tolerance`, relative, of `expected`. */
#define REQUIRE_ALL_NEAR(a, expected, tolerance)                                                   \
    require_all_near(__FILE__, __LINE__, #a, a, expected, tolerance)
void require_all_near(const char *file, int line, const char *what, array a, double expected,
                      double tolerance);

#endif
