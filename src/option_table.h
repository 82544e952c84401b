/* The table of options and of a step's settings. Checks, checkpoints and every layer go by it. */
#ifndef O8_SRC_OPTION_TABLE_H
#define O8_SRC_OPTION_TABLE_H

#include "src/fields.h"

extern const o8_fields o8_option_fields, o8_config_fields;

#endif
