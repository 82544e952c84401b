/* Results on standard output: a table, row by row, or one JSON document at the end. */
#ifndef O8_BENCH_REPORT_H
#define O8_BENCH_REPORT_H

#include "measure.h"

#include <jansson.h>

typedef struct report {
    double parameters;
    json_t *document; /* NULL for a table */
} report;

report report_begin(const settings *run, const machine *device, const char *back_end);
void report_case(report *out, const bench_case *timed, const measurement *result);
void report_end(report *out);

#endif
