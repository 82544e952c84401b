/* pow, log and exp from the four basic operations. The math libraries of CPU and GPU differ in the
 * last bits, and so would the weights. */
#ifndef O8_RULES_POWERS_H
#define O8_RULES_POWERS_H

#include "simd/inline.h"

/* 1 - beta^step, for 0 <= beta < 1. Squaring the distance from 1 avoids the cancellation. */
O8_FN double o8_bias_correction(double beta, int64_t step) {
    double result = 0;
    for (double gap = 1 - beta; step > 0; step /= 2) {
        if (step % 2) result += gap * (1 - result);
        gap *= 2 - gap;
    }
    return result;
}

#define O8_LN2 0.69314718055994530942

/* For 0 < x <= 1. */
O8_FN double o8_log(double x) {
    int halvings = 0;
    for (; x < 0.75; halvings++) x *= 2;
    double z = (x - 1) / (x + 1);
    double series = 0;
    for (int n = 25; n > 0; n -= 2) series = series * z * z + 1.0 / n;
    return 2 * z * series - halvings * O8_LN2;
}

/* For -745 < x <= 0. */
O8_FN double o8_exp(double x) {
    int halvings = (int)(-x / O8_LN2);
    x += halvings * O8_LN2;
    double series = 1;
    for (int n = 18; n > 0; n--) series = 1 + series * x / n;
    for (; halvings > 0; halvings--) series /= 2;
    return series;
}

#endif
