/* Times optimizer steps against the floor that their memory traffic sets. See --help. */
#include "report.h"
#include "support/fail.h"

#include <stdio.h>
#include <stdlib.h>

static const machine *open_machine(o8_device device) {
#ifdef O8_HAVE_CUDA
    if (device.kind == O8_CUDA) return open_cuda(device);
#endif
    return open_cpu(device);
}

static void run_cases(const settings *run, const case_list *list) {
    const char *back_end = NULL;
    require_ok(o8_device_check(run->device, &back_end));
    const machine *device = open_machine(run->device);
    model *tensors = model_create(device, run, list);
    report out = report_begin(run, device, back_end);

    /* The machine's speed drifts, so the baseline is stepped in turn with each case, on tensors of
     * its own. */
    model *baseline_tensors = model_create(device, run, list);
    o8_optimizer *baseline = NULL;
    size_t baseline_case = SIZE_MAX;
    for (size_t i = 0; i < list->count; i++) {
        const bench_case *timed = &list->cases[i];
        if (!timed->selected) continue;
        if (timed->baseline != baseline_case) {
            baseline_case = timed->baseline;
            o8_optimizer_destroy(baseline);
            baseline = warmed_up(device, baseline_tensors, &list->cases[baseline_case]);
        }
        const measurement result =
            measure(device, tensors, timed, i == baseline_case ? NULL : baseline, run->repeats);
        report_case(&out, timed, &result);
    }
    o8_optimizer_destroy(baseline);
    model_destroy(baseline_tensors);

    report_end(&out);
    model_destroy(tensors);
    if (device->close) device->close();
}

int main(int argc, char **argv) {
    const settings run = parse_settings(argc, argv);
    const case_list list = list_cases(&run);
    if (run.list) {
        for (size_t i = 0; i < list.count; i++)
            if (list.cases[i].selected) puts(list.cases[i].name);
    } else {
        run_cases(&run, &list);
    }
    free(list.cases);
    free(run.filters);
    return EXIT_SUCCESS;
}
