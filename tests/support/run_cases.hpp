// The end of main() for the Check programs in C++.
#pragma once

#include <check.h>

#include <initializer_list>

// Returns the exit status.
inline int run_cases(const char *name, double timeout, std::initializer_list<TCase *> cases,
                     SFun before_each = nullptr) {
    Suite *suite = suite_create(name);
    for (TCase *tests : cases) {
        tcase_add_checked_fixture(tests, before_each, nullptr);
        tcase_set_timeout(tests, timeout);
        suite_add_tcase(suite, tests);
    }
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    const int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed != 0;
}
