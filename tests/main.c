#include "support/scenario.h"

#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { EXIT_USAGE = 2, EXIT_SKIPPED = 77 };

static int usage(FILE *to, int status) {
    (void)fputs("usage: o8_tests [--backend cpu|cuda|standin] [--digest]\n"
                "  --backend  where the tests run (cpu). cuda exits with 77 if it is unavailable;\n"
                "             standin is cuda, and fails unless the driver is tests/standin\n"
                "  --digest   print a digest of fixed runs, the same on every machine, and exit\n"
                "environment:\n"
                "  CK_RUN_SUITE=name, CK_RUN_CASE=name  run only that file or test\n"
                "  CK_EXCLUDE_TAGS=slow                 leave out the slow tests\n"
                "  CK_INCLUDE_TAGS=sanitizer            run only a few that reach every kernel\n"
                "  O8_TEST_EXACT=1                      CUDA: no guard bytes, outputs unwritten\n"
                "  O8_TEST_LONG=1                       CUDA: add the tests of many steps\n"
                "  O8_TEST_HUGE=1                       add the test that needs 13 GB\n"
                "  O8_TEST_VERBOSE=1                    print measured errors\n",
                to);
    return status;
}

static int run_suites(void) {
    SRunner *runner = create_runner();
    srunner_run_all(runner, CK_ENV);
    int run = srunner_ntests_run(runner), failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    release_all();
    if (run == 0) (void)fputs("no test was selected\n", stderr);
    return run > 0 && failed == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(int argc, char **argv) {
    static const struct option flags[] = {{"backend", required_argument, NULL, 'b'},
                                          {"digest", no_argument, NULL, 'd'},
                                          {"help", no_argument, NULL, 'h'},
                                          {NULL, 0, NULL, 0}};
    const char *backend = "cpu";
    bool digest = false;
    for (int flag; (flag = getopt_long(argc, argv, "", flags, NULL)) != -1;) {
        switch (flag) {
        case 'b': backend = optarg; break;
        case 'd': digest = true; break;
        case 'h': return usage(stdout, EXIT_SUCCESS);
        default: return usage(stderr, EXIT_USAGE);
        }
    }
    bool needs_standin = !strcmp(backend, "standin");
    if (needs_standin || !strcmp(backend, "cuda")) test_device.kind = O8_CUDA;
    if (optind < argc || (!testing_cuda() && strcmp(backend, "cpu") != 0))
        return usage(stderr, EXIT_USAGE);

    o8_status status = o8_device_check(test_device, NULL);
    if (status != O8_OK) {
        bool absent = status == O8_UNAVAILABLE && testing_cuda() && !needs_standin;
        (void)fprintf(stderr, "%s: %s\n", absent ? "skipped" : "failed", o8_last_error());
        return absent ? EXIT_SKIPPED : EXIT_FAILURE;
    }
#ifdef O8_HAVE_CUDA
    if (testing_cuda()) {
        open_cuda();
        REQUIRE_CUDA(use_cuda_device(0));
    }
#endif
    REQUIRE(!needs_standin || testing_standin(), "libcuda.so.1 is not the stand-in");
    if (!digest) return run_suites();
    printf("%016" PRIx64 "\n", digest_of_fixed_runs(test_device));
    return EXIT_SUCCESS;
}
