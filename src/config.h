/* The settings of a whole step. */
#ifndef O8_SRC_CONFIG_H
#define O8_SRC_CONFIG_H

#include "src/option_table.h"

/* Copies the caller's struct, which may be NULL, over the defaults. */
o8_status o8_complete_config(const o8_config *config, o8_config *whole);

/* Such a value passes even outside the bounds: a loss_scale of 0 is off. */
bool o8_is_default_setting(const o8_field *field, const o8_config *config);

/* Checks a complete config, and copies it with what it implies spelled out. The device is left to
 * o8_open(). */
o8_status o8_resolve_config(const o8_config *config, o8_config *resolved);

/* Of a resolved config. */
static inline float o8_first_loss_scale(const o8_config *resolved) {
    return resolved->loss_scale > 0 ? (float)resolved->loss_scale : 1;
}

#endif
