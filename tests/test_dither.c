/* A step rounds state without bias between any two codes. Each rule here stores the first gradient
 * as it is, or its square, and each row of the tensor is a block that repeats one value. */
#include "support/rig.h"

static const struct {
    const char *code;
    o8_rule rule;
    settings changes;
    double least; /* of the values, as a share of the block's largest */
} cases[] = {
    {"signed map", O8_SGD, {OPTION(momentum, 0.9), OPTION(codec, O8_CODEC_DYNAMIC)}, 1e-7},
    {"unsigned map", O8_RMSPROP, {OPTION(alpha, 0), OPTION(codec, O8_CODEC_DYNAMIC)}, 3.3e-7},
    {"companded-4", O8_SGD, {OPTION(momentum, 0.9)}, 1e-4},
    {"companded-8", O8_LION, {OPTION(beta2, 0)}, 1e-5},
};

static const double scales[] = {1, 1e-30, 1e18};

enum { MOST_ROWS = 4096, COPIES = O8_BLOCK_SIZE - 1 };

/* From just under 1 downwards, with several values in every interval of every code. */
static int sweep(double *values, double least, bool is_signed) {
    int count = 0;
    for (double x = 0.999; x > least; count++) {
        REQUIRE_TRUE(count < MOST_ROWS);
        values[count] = is_signed && count % 2 ? -x : x;
        x *= 1 - 0.0015 * pow(x, -0.3);
    }
    return count;
}

static void require_unbiased(const double *decoded, double value, double *interval) {
    double low = INFINITY, high = -INFINITY, sum = 0;
    for (int i = 0; i < COPIES; i++) {
        low = fmin(low, decoded[i]);
        high = fmax(high, decoded[i]);
        sum += decoded[i];
    }
    /* A value may fall on a code. Intervals shrink towards zero, so the one before then serves. */
    if (high > low) *interval = high - low;
    REQUIRE(fabs(sum / COPIES - value) <= 0.02 * *interval,
            "%g became %g on average, between %g and %g", value, sum / COPIES, low, high);
}

START_TEST(every_interval_is_unbiased) {
    int index = _i % COUNT(cases);
    double scale = scales[_i / COUNT(cases)];
    describe_case("%s, scale %g", cases[index].code, scale);
    o8_options options = o8_default_options(cases[index].rule);
    apply_settings(&options, cases[index].changes);
    bool squares = options.rule == O8_RMSPROP;
    double values[MOST_ROWS] = {0};
    int rows = sweep(values, cases[index].least, !squares);

    rig *r = rig_new(CORE);
    const slot *s = rig_add(r, options, shaped(O8_F32, rows, O8_BLOCK_SIZE));
    double *grad = array_read(s->grad);
    for (int i = 0; i < s->grad.size; i++) {
        double value = scale * (i % O8_BLOCK_SIZE < COPIES ? values[i / O8_BLOCK_SIZE] : 1);
        grad[i] = squares ? sqrt(value) : value;
    }
    array_write(s->grad, grad);
    rig_step(r);

    const double *decoded = array_read(slot_state(s, s->state.names[0]));
    double interval = 0;
    for (int row = 0; row < rows; row++, decoded += O8_BLOCK_SIZE)
        require_unbiased(decoded, scale * values[row], &interval);
}
END_TEST

SUITE(dither) { add_test(suite, every_interval_is_unbiased, COUNT(cases) * COUNT(scales), QUICK); }
