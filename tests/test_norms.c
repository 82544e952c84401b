/* A gradient's norm has nearly a double's precision, although most tiles are summed in floats. */
#include "support/rig.h"

enum { TILE = 8192 };

typedef struct spread {
    const char *name;
    int largest, binades; /* the magnitudes are up to 2^largest, and spread over this many */
} spread;

static double draw(rng *noise, spread of) {
    const double fraction = random_signed(noise);
    return ldexp(fraction, of.largest - random_below(noise, of.binades));
}

static double norm_on(o8_device device, o8_tensor tensor, int offset, const double *grads) {
    rig *r = rig_on(device, CORE);
    r->config.skip_nonfinite = true;
    r->grad_offset = offset;
    array_write(rig_add(r, o8_default_options(O8_SGD), tensor)->grad, grads);
    rig_step(r);
    return rig_step_state(r).grad_norm;
}

static void require_precise_norm(o8_tensor tensor, int offset, const double *grads) {
    long double squares = 0;
    for (int64_t i = 0; i < tensor.rows * tensor.row_length; i++) {
        const long double grad = round_to(tensor.grad_dtype, grads[i]);
        squares += grad * grad;
    }
    const double norm = norm_on(test_device, tensor, offset, grads);
    REQUIRE_NEAR(norm, (double)sqrtl(squares), 1e-12);
    REQUIRE_EQUAL(norm, norm_on((o8_device){.isa = O8_ISA_PORTABLE}, tensor, 0, grads));
}

START_TEST(norms_are_precise_at_every_offset_and_magnitude) {
    static const spread spreads[] = {{"ordinary", 0, 1},
                                     {"fp16's range", 15, 40},
                                     {"fp16's subnormals", -14, 10},
                                     {"totals just over the least for floats", -45, 1},
                                     {"totals just under it", -46, 1},
                                     {"squares that vanish beside a total that does not", -42, 50},
                                     {"subnormal squares", -63, 12},
                                     {"subnormal gradients", -126, 20},
                                     {"sums that nearly overflow", 62, 1},
                                     {"sums that overflow", 63, 1},
                                     {"squares that overflow", 127, 4},
                                     {"all floats", 127, 270}};
    static const int shapes[][2] = {{1, TILE}, {1, 2 * TILE + 259}, {37, 259}, {1, 5}};
    const o8_dtype dtype = _i;
    rng noise = {dtype};
    for (int k = 0; k < COUNT(spreads) * 8; k++) {
        const spread of = spreads[k / 8];
        if (dtype == O8_F16 && of.largest > 15) continue;
        const int offset = k % 8;
        const int *shape = shapes[(k + k / 8 * (offset > 0)) % COUNT(shapes)];
        const size_t size = (size_t)shape[0] * (size_t)shape[1];
        describe_case("%s, %s, %d x %d from %d", dtype_name(dtype), of.name, shape[0], shape[1],
                      offset);
        double *grads = host_alloc(size * sizeof *grads);
        for (size_t i = 0; i < size; i++) grads[i] = draw(&noise, of);
        require_precise_norm(shaped(dtype, shape[0], shape[1]), offset, grads);
        require_intact_guards();
        release_all();
    }
}
END_TEST

/* The rest are equal, so their rounding errors all lean one way. */
START_TEST(one_large_gradient_hides_none_of_the_rest) {
    static const int largest[] = {0, -39, -40, -41, 63, 64};
    const o8_dtype dtype = _i % 2 ? O8_BF16 : O8_F32;
    const int exponent = largest[_i / 2];
    double *grads = host_alloc(TILE * sizeof *grads);
    for (int below = 0; below <= 36; below += 3) {
        describe_case("%s, 2^%d and 2^%d", dtype_name(dtype), exponent, exponent - below);
        for (int i = 0; i < TILE; i++) grads[i] = ldexp(i < 256 ? 1 : 0.7, exponent - below);
        grads[below] = ldexp(1, exponent);
        require_precise_norm(shaped(dtype, 1, TILE), 0, grads);
    }
}
END_TEST

/* No tile may pass for all zeros, wherever its one gradient lies. */
START_TEST(a_lone_gradient_is_the_norm) {
    static const int places[] = {0, 7, 8, 252, 255, 256, TILE - 1, TILE, TILE + 2};
    static const double sizes[] = {-0x1p-149, 0x1p-80, 0x1.234p-60, 0x1p127};
    double *grads = host_alloc((TILE + 3) * sizeof *grads);
    for (int k = 0; k < COUNT(places); k++) {
        describe_case("%a at %d", sizes[_i], places[k]);
        grads[places[k]] = sizes[_i];
        require_precise_norm(shaped(O8_F32, 1, TILE + 3), k % 4, grads);
        grads[places[k]] = 0;
    }
}
END_TEST

SUITE(norms) {
    add_test(suite, norms_are_precise_at_every_offset_and_magnitude, O8_F64 + 1, QUICK);
    add_test(suite, one_large_gradient_hides_none_of_the_rest, 12, QUICK);
    add_test(suite, a_lone_gradient_is_the_norm, 4, QUICK);
}
