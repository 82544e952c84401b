#include "selftest.hpp"

int main() {
    Suite *suite = suite_create("emulation");
    for (TCase *tests : {kernel_tests(), stream_tests(), fault_tests()}) {
        tcase_set_timeout(tests, 60);
        suite_add_tcase(suite, tests);
    }
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    const int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed != 0;
}
