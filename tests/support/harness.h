/* Registration and assertions, on top of Check. */
#ifndef O8_TESTS_HARNESS_H
#define O8_TESTS_HARNESS_H

#include <check.h>
#include <math.h>
#include <optim8/optim8.h>

#if defined(__MINGW32__) && !defined(__clang__)
#define PRINTF_STYLE gnu_printf
#else
#define PRINTF_STYLE printf
#endif

#define COUNT(table) ((int)(sizeof(table) / sizeof *(table)))

/* The back end under test, from --backend. */
extern o8_device test_device;
extern const o8_device cpu_device;

bool testing_cuda(void);
bool testing_standin(void);

typedef enum test_cost {
    QUICK,
    SANITIZED, /* as QUICK, and tagged "sanitizer": few launches, for compute-sanitizer */
    SLOW,      /* tagged "slow", for CK_EXCLUDE_TAGS */
    LONG       /* as SLOW. On CUDA it needs O8_TEST_LONG, since equal bits stand in for it. */
} test_cost;

/* Runs `test` with _i from 0 to rows - 1. */
void add_test(Suite *suite, const TTest *test, int rows, test_cost cost);

/* Opens the function that adds a file's tests to `suite`. */
#define SUITE(name)                                                                                \
    static void add_tests(Suite *suite);                                                           \
    __attribute__((constructor)) static void announce(void) { declare_suite(#name, add_tests); }   \
    static void add_tests(Suite *suite)

void declare_suite(const char *name, void (*add_tests)(Suite *suite));
SRunner *create_runner(void);

/* Check's own assertions write to a file each time they pass, which is too slow in a loop. */
#define REQUIRE(condition, ...) ((condition) ? (void)0 : FAIL(__VA_ARGS__))
#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define REQUIRE_OK(call) REQUIRE((call) == O8_OK, "%s: %s", #call, o8_last_error())
#define REQUIRE_TRUE(condition) REQUIRE(condition, "%s is false", #condition)

/* `tolerance` is relative to `expected`. */
#define REQUIRE_NEAR(actual, expected, tolerance)                                                  \
    require_near(__FILE__, __LINE__, #actual, actual, expected, tolerance)
#define REQUIRE_EQUAL(actual, expected) REQUIRE_NEAR((double)(actual), (double)(expected), 0)
#define REQUIRE_AT_MOST(actual, bound) require_at_most(__FILE__, __LINE__, #actual, actual, bound)

/* The call fails with this status, and its message holds each of the words that follow. */
#define REQUIRE_FAILS(call, status, ...)                                                           \
    require_failure(__FILE__, __LINE__, call, status, (const char *const[]){__VA_ARGS__, NULL})
#define REQUIRE_REFUSED(call, ...) REQUIRE_FAILS(call, O8_INVALID_ARGUMENT, __VA_ARGS__)

/* Names the case in hand, for failures and reports. */
__attribute__((format(PRINTF_STYLE, 1, 2))) void describe_case(const char *format, ...);

/* Prints a measured figure if O8_TEST_VERBOSE is set. */
__attribute__((format(PRINTF_STYLE, 1, 2))) void report(const char *format, ...);

__attribute__((format(PRINTF_STYLE, 3, 4), noreturn)) void fail_at(const char *file, int line,
                                                                   const char *format, ...);
void require_near(const char *file, int line, const char *what, double actual, double expected,
                  double tolerance);
void require_at_most(const char *file, int line, const char *what, double actual, double bound);
void require_failure(const char *file, int line, o8_status actual, o8_status expected,
                     const char *const *words);

#endif
