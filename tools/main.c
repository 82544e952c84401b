/* The optim8 command. */
#include "inspect.h"
#include "text.h"

#include <getopt.h>
#include <optim8/optim8.h>
#include <stdio.h>
#include <stdlib.h>

enum { EXIT_USAGE = 2 };

static int usage(FILE *to, int status) {
    fputs("usage: optim8 doctor\n"
          "       optim8 inspect FILE\n"
          "       optim8 --version\n"
          "\n"
          "doctor describes this build, the driver and the GPUs, and tests a step on each device.\n"
          "It exits with 1 if one of them cannot be used.\n"
          "\n"
          "inspect lists the tensors of a checkpoint, and verifies its checksums and contents.\n"
          "It exits with 0 if the file is sound, and with 1 if it is not or cannot be read.\n",
          to);
    return status;
}

static void print_line(void *context, const char *line) {
    (void)context;
    puts(line);
    fflush(stdout); /* a broken driver may end the process */
}

static int doctor(void) {
    if (o8_diagnose(print_line, NULL) == O8_OK) return EXIT_SUCCESS;
    fprintf(stderr, "optim8: %s\n", o8_last_error());
    return EXIT_FAILURE;
}

static int run(int argc, char **argv) {
    static const struct option options[] = {
        {"help", no_argument, NULL, 'h'}, {"version", no_argument, NULL, 'v'}, {NULL, 0, NULL, 0}};
    switch (getopt_long(argc, argv, "h", options, NULL)) {
    case -1: break;
    case 'h': return usage(stdout, EXIT_SUCCESS);
    case 'v': printf("optim8 %s\n", o8_version()); return EXIT_SUCCESS;
    default: return usage(stderr, EXIT_USAGE);
    }
    if (argc - optind == 1 && strcmp(argv[optind], "doctor") == 0) return doctor();
    if (argc - optind != 2 || strcmp(argv[optind], "inspect") != 0)
        return usage(stderr, EXIT_USAGE);
    return inspect(argv[optind + 1]);
}

int main(int argc, char **argv) {
    int status = run(argc, start_text(argv));
    if (fflush(stdout) == 0 && !ferror(stdout)) return status;
    perror("optim8: cannot write the output");
    return EXIT_FAILURE;
}
