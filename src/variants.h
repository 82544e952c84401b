/* The rows of the table of rules: one for each set of state arrays that a rule can have. */
#ifndef O8_SRC_VARIANTS_H
#define O8_SRC_VARIANTS_H

#include "kernels/rules/rule.h"

typedef struct o8_variant {
    int index; /* in the table of rules */
    o8_rule_spec spec;
} o8_variant;

/* `with` has O8_WITH_ flags of options that the rule has. Refuses a value that is no rule. */
o8_status o8_find_variant(o8_rule rule, unsigned with, o8_variant *variant);

unsigned o8_variant_flags(const o8_options *options);

/* Whether any variant has an array of that name. If so, sets *kind. */
bool o8_find_array(o8_rule rule, const char *name, o8_kind *kind);

/* Refuses names that are not the rule's or that repeat, and too few for any variant. They may mix
 * variants, as those of torch's centered RMSprop do. */
o8_status o8_check_array_names(o8_rule rule, const char *const *names, size_t count);

/* -1 if it is not among them. */
int o8_index_of_name(const char *const *names, size_t count, const char *name);

#endif
