#include "src/config.h"
#include "src/error.h"
#include "src/fields.h"

#include <float.h>

static const o8_config defaults = {.struct_size = sizeof defaults,
                                   .growth_factor = 2,
                                   .backoff_factor = 0.5,
                                   .growth_interval = 2000};
#define FIRST_DYNAMIC_SCALE 65536

static const o8_range growth = {1 + DBL_EPSILON, FLT_MAX, "more than 1, and finite in fp32"};
static const o8_range backoff = {FLT_MIN, 1 - DBL_EPSILON / 2, "more than 0, and less than 1"};

#define FIELD(member, range) O8_FIELD(o8_config, member, range, 0)
static const o8_field fields[] = {FIELD(max_grad_norm, o8_amount), FIELD(skip_nonfinite, o8_flag),
                                  FIELD(zero_grad, o8_flag), FIELD(dynamic_loss_scale, o8_flag)};
static const o8_field loss_scale = FIELD(loss_scale, o8_positive);
static const o8_field dynamic_fields[] = {FIELD(growth_factor, growth),
                                          FIELD(backoff_factor, backoff),
                                          FIELD(growth_interval, o8_positive)};

void o8_config_init(o8_config *config, size_t struct_size) {
    if (!config || struct_size < sizeof struct_size) return;
    memset(config, 0, struct_size);
    if (struct_size == sizeof *config) memcpy(config, &defaults, sizeof defaults);
    config->struct_size = struct_size;
}

static o8_status check_loss_scale(const o8_config *config) {
    if (config->loss_scale != 0) O8_TRY(o8_check_field(&loss_scale, config, "config"));
    for (size_t i = 0; i < sizeof dynamic_fields / sizeof *dynamic_fields; i++) {
        const o8_field *field = &dynamic_fields[i];
        if (o8_field_value(field, config) == o8_field_value(field, &defaults)) continue;
        O8_TRY(o8_check_field(field, config, "config"));
        if (!config->dynamic_loss_scale)
            return O8_REFUSE("config.%s has no effect without dynamic_loss_scale", field->name);
    }
    return O8_OK;
}

o8_status o8_resolve_config(const o8_config *config, o8_config *resolved) {
    if (!config) config = &defaults;
    O8_REQUIRE_STRUCT(config, o8_default_config);
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        O8_TRY(o8_check_field(&fields[i], config, "config"));
    O8_TRY(check_loss_scale(config));
    O8_TRY(o8_check_array("config.grad_scale_pointer", config->grad_scale_pointer, false,
                          sizeof(float)));
    O8_TRY(o8_check_array("config.skip_pointer", config->skip_pointer, false, sizeof(float)));
    if (config->all_reduce_context && !config->all_reduce)
        return O8_REFUSE("config.all_reduce_context has no effect without all_reduce");

    *resolved = *config;
    if (config->dynamic_loss_scale && config->loss_scale == 0)
        resolved->loss_scale = FIRST_DYNAMIC_SCALE;
    if (resolved->loss_scale > 0) resolved->skip_nonfinite = true;
    return O8_OK;
}
