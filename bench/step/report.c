#include "report.h"

#include "support/fail.h"

#include <inttypes.h>
#include <stdio.h>

/* At most 15% more time than the same bytes unsharded. */
static const double shard_target = 1 / 1.15;

static void print_heading(const settings *run, const machine *device, const char *back_end) {
    printf("optim8 %s on %s (%s", o8_version(), device->hardware, back_end);
    if (device->threads > 0) printf(", threads: %d", device->threads);
    printf(")\n%" PRId64 " parameters as %" PRId64 " x [%" PRId64 ", %" PRId64
           "]; medians of %d steps\n",
           parameter_count(run), run->tensors, run->rows, run->row_length, run->repeats);
    printf("floor: a %s over the same bytes. speed-up: over the rule's f32/32bit case.\n",
           device->floor_name);
    printf("A shard's is over the same bytes unsharded, and its target is %.2fx.\n\n",
           shard_target);
    printf("%-44s %9s %9s %8s %8s %9s %9s %9s\n", "case", "step ms", "ns/param", "B/param", "GB/s",
           "floor ms", "of floor", "speed-up");
}

report report_begin(const settings *run, const machine *device, const char *back_end) {
    report out = {.parameters = (double)parameter_count(run)};
    if (!run->json) {
        print_heading(run, device, back_end);
        return out;
    }
    out.document = json_pack("{ss ss ss si sI sI sI sI si ss s[]}",          //
                             "version", o8_version(),                        //
                             "hardware", device->hardware,                   //
                             "back_end", back_end,                           //
                             "threads", device->threads,                     //
                             "parameters", (json_int_t)parameter_count(run), //
                             "tensors", (json_int_t)run->tensors,            //
                             "rows", (json_int_t)run->rows,                  //
                             "row_length", (json_int_t)run->row_length,      //
                             "repeats", run->repeats,                        //
                             "floor", device->floor_name,                    //
                             "cases");
    if (!out.document) fail("cannot write the run's description as JSON");
    return out;
}

void report_case(report *out, const bench_case *timed, const measurement *result) {
    const double step_ms = result->step_seconds * 1e3, floor_ms = result->floor_seconds * 1e3;
    const double ns_per_parameter = result->step_seconds * 1e9 / out->parameters;
    const double bytes_per_parameter = (double)result->bytes_moved / out->parameters;
    const double gb_per_second = bytes_per_parameter / ns_per_parameter;
    const double fraction = floor_ms / step_ms;
    const double speedup = result->speedup;

    if (!out->document) {
        const char *verdict = speedup >= shard_target ? " met" : " missed";
        printf("%-44s %9.3f %9.4f %8.2f %8.1f %9.3f %8.0f%% %8.2fx%s\n", timed->name, step_ms,
               ns_per_parameter, bytes_per_parameter, gb_per_second, floor_ms, 100 * fraction,
               speedup, timed->shard_row_length ? verdict : "");
        fflush(stdout);
        return;
    }
    json_t *row = json_pack("{ss ss ss ss si sI sI sf sf sf sf sf sf sf}",  //
                            "name", timed->name,                            //
                            "rule", o8_rule_name(timed->options.rule),      //
                            "dtype", dtype_name(timed->dtype),              //
                            "grad_dtype", dtype_name(timed->grad_dtype),    //
                            "passes", result->passes,                       //
                            "state_bytes", (json_int_t)result->state_bytes, //
                            "bytes_moved", (json_int_t)result->bytes_moved, //
                            "bytes_per_parameter", bytes_per_parameter,     //
                            "step_ms", step_ms,                             //
                            "ns_per_parameter", ns_per_parameter,           //
                            "gb_per_second", gb_per_second,                 //
                            "floor_ms", floor_ms,                           //
                            "fraction_of_floor", fraction,                  //
                            "speedup", speedup);
    if (json_array_append_new(json_object_get(out->document, "cases"), row) != 0)
        fail("cannot write %s as JSON: its step was too short for the clock", timed->name);
}

void report_end(report *out) {
    if (out->document) {
        json_dumpf(out->document, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
        putchar('\n');
        json_decref(out->document);
    }
    if (fflush(stdout) != 0 || ferror(stdout)) fail("cannot write the results");
}
