#include "src/config.h"
#include "src/error.h"

#include <float.h>

static const o8_config defaults = {.struct_size = sizeof defaults,
                                   .growth_factor = 2,
                                   .backoff_factor = 0.5,
                                   .growth_interval = 2000};
#define FIRST_DYNAMIC_SCALE 65536

static const o8_range growth = {1 + DBL_EPSILON, FLT_MAX, "more than 1, and finite in fp32", NULL};
static const o8_range backoff = {FLT_MIN, 1 - DBL_EPSILON / 2, "more than 0, and less than 1",
                                 NULL};

/* These are also what a checkpoint holds, so zero_grad, which is the calling loop's affair, is
 * absent. */
enum { HAS_DYNAMIC_SCALE = 1 };
#define FIELD(member, range, needs) O8_FIELD(o8_config, member, range, needs)
static const o8_field fields[] = {
    FIELD(seed, o8_any, 0),
    FIELD(max_grad_norm, o8_amount, 0),
    FIELD(skip_nonfinite, o8_flag, 0),
    FIELD(loss_scale, o8_positive, 0),
    FIELD(dynamic_loss_scale, o8_flag, 0),
    FIELD(growth_factor, growth, HAS_DYNAMIC_SCALE),
    FIELD(backoff_factor, backoff, HAS_DYNAMIC_SCALE),
    FIELD(growth_interval, o8_positive, HAS_DYNAMIC_SCALE),
};
const o8_fields o8_config_fields = O8_FIELDS(fields);

void o8_config_init(o8_config *config, size_t struct_size) {
    if (!config || struct_size < sizeof struct_size) return;
    memset(config, 0, struct_size);
    if (struct_size == sizeof *config) memcpy(config, &defaults, sizeof defaults);
    config->struct_size = struct_size;
}

/* A default passes even outside the range: a loss_scale of 0 is off. */
static o8_status check_fields(const o8_config *config) {
    for (const o8_field *field = fields; field < o8_config_fields.end; field++) {
        if (o8_field_value(field, config) == o8_field_value(field, &defaults)) continue;
        O8_TRY(o8_check_field(field, config, "config"));
        if (field->needs == HAS_DYNAMIC_SCALE && !config->dynamic_loss_scale)
            return O8_REFUSE("config.%s has no effect without dynamic_loss_scale", field->name);
    }
    return O8_OK;
}

o8_status o8_resolve_config(const o8_config *config, o8_config *resolved) {
    if (!config) config = &defaults;
    O8_REQUIRE_STRUCT(config, o8_default_config);
    O8_TRY(check_fields(config));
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
