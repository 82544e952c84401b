/* 8-bit state against the float64 reference, on gradients that are anything but fresh noise. */
#include "support/rig.h"

enum { SIZE = 2 * O8_BLOCK_SIZE };

typedef struct history {
    int steps;
    int period;     /* after which the noise repeats; 0 is never */
    double sigma;   /* of the elements' log-normal scales */
    double mean;    /* of every gradient, in units of its scale */
    double noise;   /* likewise */
    double leaders; /* the factor on each block's first element */
} history;

/* The distance from the reference, over the distance that it moved. */
static double error_under(o8_options options, history h) {
    options.state_bits = 8;
    rig *r = rig_new(CORE);
    r->mirrored = true;
    const slot *s = rig_add(r, options, shaped(O8_F32, 1, SIZE));
    const double *start = array_read(s->weight);
    double scale[SIZE];
    double grad[SIZE];
    rng noise = {3};
    for (int i = 0; i < SIZE; i++)
        scale[i] = exp(h.sigma * random_normal(&noise)) * (i % O8_BLOCK_SIZE ? 1 : h.leaders);
    const rng first = noise;
    for (int step = 0; step < h.steps; step++) {
        if (h.period && step % h.period == 0) noise = first;
        for (int i = 0; i < SIZE; i++)
            grad[i] = scale[i] * (h.mean + h.noise * random_normal(&noise));
        array_write(s->grad, grad);
        rig_step(r);
    }
    double error = relative_error(s->weight, s->reference->weight, start);
    report("error %.2f%%", 100 * error);
    return error;
}

/* The golden ratio's multiples nearly repeat at the Fibonacci numbers. */
static const int periods[] = {34, 55, 89, 100, 144, 233};

START_TEST(dither_does_not_resonate_with_a_cycled_data_set) {
    describe_case("period %d", periods[_i]);
    REQUIRE_AT_MOST(error_under(plain_adamw(), (history){10000, periods[_i], 1, 0.3, 1, 1}), 0.06);
}
END_TEST

/* The worst case of the range code: one element stretches its block's grid to the limit. */
START_TEST(a_silent_element_costs_its_block_a_bounded_error) {
    REQUIRE_AT_MOST(error_under(plain_adamw(), (history){1000, 0, 0, 0.3, 1, 1e-9}), 0.08);
}
END_TEST

START_TEST(centered_rmsprop_sees_the_variance_of_a_steady_gradient) {
    o8_options options = o8_default_options(O8_RMSPROP);
    options.centered = true;
    options.codec = _i;
    REQUIRE_AT_MOST(error_under(options, (history){2000, 0, 0, 1, 0.01, 1}), 0.02);
}
END_TEST

SUITE(histories) {
    add_test(suite, dither_does_not_resonate_with_a_cycled_data_set, COUNT(periods), LONG);
    add_test(suite, a_silent_element_costs_its_block_a_bounded_error, 1, SLOW);
    add_test(suite, centered_rmsprop_sees_the_variance_of_a_steady_gradient, 2, SLOW);
}
