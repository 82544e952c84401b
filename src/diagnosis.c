/* The report behind `optim8 doctor` and `python -m optim8`. */
#include "kernels/cuda/inventory.h"
#include "src/device.h"
#include "src/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 128, ROW_LENGTH = 256, SIZE = ROWS * ROW_LENGTH, LINE_BYTES = 1200 };

typedef struct operands {
    uint16_t weight[SIZE], grad[SIZE]; /* bf16 */
} operands;

typedef struct outcome {
    operands values;
    uint8_t codes[2][SIZE];
} outcome;

typedef struct diagnosis {
    o8_print_fn print;
    void *context;
    o8_status status; /* of the latest check that failed */
    outcome expected, actual;
} diagnosis;

O8_PRINTF(3) static void say(const diagnosis *self, const char *label, const char *format, ...) {
    char line[LINE_BYTES];
    int indent = snprintf(line, sizeof line, "%-10s", label);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(line + indent, sizeof line - (size_t)indent, format, arguments);
    va_end(arguments);
    self->print(self->context, line);
}

/* Both signs, and magnitudes from 2^-7 to 2. */
static void make_up(uint16_t *values, uint32_t seed) {
    for (int i = 0; i < SIZE; i++) {
        seed = seed * 1664525U + 1013904223U;
        values[i] = (uint16_t)(0x3c00U | (seed >> 16 & 0x83ffU));
    }
}

static o8_status step_and_fetch(o8_session *session, o8_optimizer *optimizer, operands *memory,
                                outcome *result) {
    const o8_backend *backend = session->backend;
    make_up(result->values.weight, 1);
    make_up(result->values.grad, 2);
    O8_TRY(backend->copy(session, memory, &result->values, sizeof *memory));
    o8_tensor tensor =
        o8_make_tensor("sample", memory->weight, memory->grad, O8_BF16, ROWS, ROW_LENGTH);
    O8_TRY(o8_optimizer_add_tensor(optimizer, 0, &tensor, NULL));
    O8_TRY(o8_optimizer_step(optimizer, NULL));
    o8_param param;
    O8_TRY(o8_optimizer_param(optimizer, 0, &param));
    for (int i = 0; i < 2; i++)
        O8_TRY(backend->copy(session, result->codes[i], param.state->values[i].data, SIZE));
    return backend->copy(session, &result->values, memory, sizeof *memory);
}

/* 8-bit AdamW with clipping, which runs the kernels that measure too. */
static o8_status take_step(o8_device device, outcome *result) {
    o8_options options = o8_default_options(O8_ADAMW);
    o8_config config = o8_default_config();
    options.state_bits = 8;
    config.device = device;
    config.max_grad_norm = 1;
    o8_session session;
    O8_TRY(o8_open(&session, device, NULL));
    o8_optimizer *optimizer = NULL;
    void *memory = NULL;
    o8_status status =
        session.backend->allocate(&session, &memory, sizeof(operands), O8_UNINITIALIZED);
    if (status == O8_OK) status = o8_optimizer_create(&optimizer, &options, &config);
    if (status == O8_OK) status = step_and_fetch(&session, optimizer, memory, result);
    o8_optimizer_destroy(optimizer);
    session.backend->release(&session, memory);
    return o8_close(&session, status);
}

static void check_device(diagnosis *self, o8_device device, const char *label, const char *name) {
    o8_status status = take_step(device, &self->actual);
    if (status == O8_OK && memcmp(&self->actual, &self->expected, sizeof self->actual) != 0)
        status = O8_FAIL(O8_DEVICE_ERROR,
                         "a step on %s gives other bits than portable C on the CPU. Do not train "
                         "there, and report this",
                         label);
    if (status == O8_OK) {
        say(self, label, "%s: OK, a step gives the reference bits", name);
        return;
    }
    say(self, label, "%s: FAILED: %s", name, o8_last_error());
    self->status = status;
}

#ifdef O8_HAVE_CUDA
static void check_cuda(diagnosis *self) {
    o8_cuda_inventory cuda = o8_cuda_take_inventory();
    say(self, "kernels", "%s, by nvcc %d.%d, for drivers from CUDA %d.%d on", cuda.architectures,
        O8_CUDA_MAJOR_AND_MINOR(cuda.compiler_version),
        O8_CUDA_MAJOR_AND_MINOR(cuda.oldest_driver));
    if (!cuda.driver_version) {
        say(self, "driver", "%s", cuda.failure);
    } else if (cuda.failure) {
        say(self, "driver", "FAILED: %s", cuda.failure);
        self->status = O8_FAIL(O8_UNAVAILABLE, "%s", cuda.failure);
    } else {
        say(self, "driver", "for CUDA %d.%d; GPUs that it shows: %d",
            O8_CUDA_MAJOR_AND_MINOR(cuda.driver_version), cuda.device_count);
    }
    for (int index = 0; index < cuda.device_count; index++) {
        char label[24], name[160];
        (void)snprintf(label, sizeof label, "cuda:%d", index);
        o8_cuda_name_device(index, name, sizeof name);
        check_device(self, (o8_device){.kind = O8_CUDA, .index = index}, label, name);
    }
}
#else
static void check_cuda(diagnosis *self) {
    say(self, "kernels",
        "none: this optim8 was built for the CPU only. For GPUs, build it with "
        "O8_CUDA=ON");
}
#endif

static o8_status diagnose(diagnosis *self) {
    const o8_device cpu = {.kind = O8_CPU}, reference = {.threads = 1, .isa = O8_ISA_PORTABLE};
    const char *instruction_set = NULL;
    say(self, "optim8", "%s", o8_version());
    O8_TRY(o8_device_check(cpu, &instruction_set));
    O8_TRY(take_step(reference, &self->expected));
    check_device(self, cpu, "cpu", instruction_set);
    check_cuda(self);
    return self->status;
}

o8_status o8_diagnose(o8_print_fn print, void *context) {
    O8_REQUIRE(print);
    diagnosis *self = calloc(1, sizeof *self);
    if (!self) return O8_NO_MEMORY;
    self->print = print;
    self->context = context;
    o8_status status = diagnose(self);
    free(self);
    return status;
}
