/* The command line. */
#ifndef O8_BENCH_SETTINGS_H
#define O8_BENCH_SETTINGS_H

#include <optim8/optim8.h>

typedef struct settings {
    o8_device device;
    int64_t tensors, rows, row_length; /* all tensors have one shape */
    int repeats;
    bool json, list;
    const char **filters;
    int filter_count;
} settings;

/* Exits on --help and on a bad command line. The caller frees `filters`. */
settings parse_settings(int argc, char **argv);

static inline int64_t parameter_count(const settings *run) {
    return run->tensors * run->rows * run->row_length;
}

/* The value of a numeric option, from 1 to `most`. */
int64_t parse_count(const char *option, const char *text, int64_t most);
o8_isa parse_isa(const char *text);

#endif
