/* The settings of a whole step. */
#ifndef O8_SRC_CONFIG_H
#define O8_SRC_CONFIG_H

#include "src/fields.h"

/* All but the device, the pointers and the callback. */
extern const o8_fields o8_config_fields;

/* Checks `config`, which may be NULL, and copies it with what it implies spelled out. The device is
 * left to o8_open(). */
o8_status o8_resolve_config(const o8_config *config, o8_config *resolved);

#endif
