/* A run that has stopped learning keeps saying so, ever more rarely. */
#include "support/harness.h"

START_TEST(warns_at_growing_intervals) {
    static const int expected[][5] = {{1, 5, 21, 85, 341}, {32, 128, 512, 2048, 8192}};
    o8_step_state now = {.skipped_steps = 100, .nonfinite = 100};
    o8_alarm alarm = {.seen = now};
    REQUIRE_TRUE(!o8_alarm_update(&alarm, &now, 1));
    for (int step = 1, warnings = 0; warnings < 5; step++) {
        now.skipped_steps += _i;
        now.nonfinite += !_i;
        const char *warning = o8_alarm_update(&alarm, &now, 1);
        REQUIRE((warning != NULL) == (step == expected[_i][warnings]), "step %d", step);
        if (warning) REQUIRE_TRUE(strstr(warning, _i ? "skipped" : "left unchanged") && ++warnings);
    }
}
END_TEST

START_TEST(skips_between_good_steps_are_no_cause) {
    o8_step_state now = {0};
    o8_alarm alarm = {0};
    for (int step = 1; step <= 1000; step++) {
        now.skipped_steps += step % 31 != 0;
        REQUIRE_TRUE(!o8_alarm_update(&alarm, &now, 1));
    }
}
END_TEST

SUITE(alarm) {
    add_test(suite, warns_at_growing_intervals, 2, QUICK);
    add_test(suite, skips_between_good_steps_are_no_cause, 1, QUICK);
}
