#include "harness.h"

#include "memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

o8_device test_device;
const o8_device cpu_device = {.kind = O8_CPU};

static struct {
    const char *name;
    void (*add_tests)(Suite *suite);
} suites[64];
static int suite_count;

static char case_in_hand[256];
static bool under_check;

bool testing_cuda(void) { return test_device.kind == O8_CUDA; }

bool testing_standin(void) {
#ifdef O8_HAVE_CUDA
    return standin != NULL;
#else
    return false;
#endif
}

static void require_no_device_leak(void) {
#ifdef O8_HAVE_CUDA
    if (standin) REQUIRE_EQUAL(standin->read_counters().live_allocations, 0);
#endif
}

static void begin_test(void) {
    under_check = true;
    case_in_hand[0] = '\0';
    release_all(); /* Check skips the teardown of a test that fails */
}

static void end_test(void) {
    require_intact_guards();
    release_all();
    require_no_device_leak();
}

void add_test(Suite *suite, const TTest *test, int rows, test_cost cost) {
    if (cost == LONG && testing_cuda() && !getenv("O8_TEST_LONG")) return;
    TCase *test_case = tcase_create(test->name);
    if (cost != QUICK) tcase_set_tags(test_case, cost == SANITIZED ? "sanitizer" : "slow");
    tcase_add_checked_fixture(test_case, begin_test, end_test);
    tcase_add_loop_test(test_case, test, 0, rows);
    suite_add_tcase(suite, test_case);
}

void declare_suite(const char *name, void (*add_tests)(Suite *suite)) {
    if (suite_count == COUNT(suites)) FAIL("no room for suite %s", name);
    suites[suite_count].name = name;
    suites[suite_count++].add_tests = add_tests;
}

SRunner *create_runner(void) {
    SRunner *runner = srunner_create(NULL);
    srunner_set_fork_status(runner, CK_NOFORK); /* neither OpenMP nor CUDA survives a fork */
    for (int i = 0; i < suite_count; i++) {
        Suite *suite = suite_create(suites[i].name);
        suites[i].add_tests(suite);
        srunner_add_suite(runner, suite);
    }
    return runner;
}

#define FORMAT_INTO(text, format)                                                                  \
    va_list arguments;                                                                             \
    va_start(arguments, format);                                                                   \
    (void)vsnprintf(text, sizeof(text), format, arguments);                                        \
    va_end(arguments)

void describe_case(const char *format, ...) { FORMAT_INTO(case_in_hand, format); }

void report(const char *format, ...) {
    char figure[256];
    FORMAT_INTO(figure, format);
    if (getenv("O8_TEST_VERBOSE")) printf("%s: %s: %s\n", tcase_name(), case_in_hand, figure);
}

void fail_at(const char *file, int line, const char *format, ...) {
    char reason[1024];
    FORMAT_INTO(reason, format);
    if (under_check) _ck_assert_failed(file, line, "", "[%s] %s", case_in_hand, reason);
    (void)fprintf(stderr, "%s:%d: [%s] %s\n", file, line, case_in_hand, reason);
    exit(EXIT_FAILURE);
}

void require_near(const char *file, int line, const char *what, double actual, double expected,
                  double tolerance) {
    if (actual == expected || fabs(actual - expected) <= tolerance * fabs(expected)) return;
    fail_at(file, line, "%s is %.10g, not %.10g within %g", what, actual, expected, tolerance);
}

void require_at_most(const char *file, int line, const char *what, double actual, double bound) {
    if (!(actual <= bound)) fail_at(file, line, "%s is %.4g, over %.4g", what, actual, bound);
}

void require_failure(const char *file, int line, o8_status actual, o8_status expected,
                     const char *const *words) {
    if (actual != expected)
        fail_at(file, line, "status %d, not %d for \"%s\"", actual, expected, words[0]);
    for (; *words; words++)
        if (!strstr(o8_last_error(), *words))
            fail_at(file, line, "\"%s\" does not say \"%s\"", o8_last_error(), *words);
}
