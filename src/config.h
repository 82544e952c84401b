/* The settings of a whole step. */
#ifndef O8_SRC_CONFIG_H
#define O8_SRC_CONFIG_H

#include <optim8/optim8.h>

/* Checks `config`, which may be NULL, and copies it with what it implies spelled out. The device is
 * left to o8_open(). */
o8_status o8_resolve_config(const o8_config *config, o8_config *resolved);

#endif
