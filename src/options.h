/* A group's options: their defaults and checks. */
#ifndef O8_SRC_OPTIONS_H
#define O8_SRC_OPTIONS_H

#include "src/option_table.h"
#include "src/variants.h"

/* Copies the caller's struct over its rule's defaults. */
o8_status o8_complete_options(const o8_options *options, o8_options *whole);

bool o8_rule_has_field(o8_rule rule, const o8_field *field);

/* Of complete options. Sets the variant that they call for. */
o8_status o8_check_options(const o8_options *options, o8_variant *variant);

/* Completes and checks them. */
o8_status o8_accept_options(const o8_options *options, o8_options *whole, o8_variant *variant);

#endif
