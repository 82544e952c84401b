/* A group's options: defaults, checks, and the variant of the rule that they call for. */
#ifndef O8_SRC_OPTIONS_H
#define O8_SRC_OPTIONS_H

#include "kernels/rules/rule.h"
#include "src/fields.h"

typedef struct o8_variant {
    int index; /* in the table of rules */
    o8_rule_spec spec;
} o8_variant;

/* All but the rule and the pointer. */
extern const o8_fields o8_option_fields;

/* Its O8_HAS_ flags. */
unsigned o8_rule_has(o8_rule rule);

o8_status o8_check_options(const o8_options *options, o8_variant *variant);

#endif
