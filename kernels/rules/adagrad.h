/* Adagrad (Duchi et al. 2011). */
#ifndef O8_RULES_ADAGRAD_H
#define O8_RULES_ADAGRAD_H

#include "kernels/rules/rule.h"

enum { O8_ADAGRAD_INITIAL = O8_RULE_COEFS };

O8_HOOK_FN void o8_adagrad_defaults(o8_options *options) {
    options->lr = 1e-2;
    options->eps = 1e-10;
    options->lr_decay = 0;
    options->initial_accumulator = 0;
}

O8_HOOK_FN void o8_adagrad_prepare(double *k, const o8_step_info *info) {
    k[O8_STEP] /= 1 + (double)(info->step - 1) * info->options->lr_decay;
    k[O8_ADAGRAD_INITIAL] = info->options->initial_accumulator;
}

O8_HOOK_FN o8_f o8_adagrad_update(o8_element *element, const o8_f *k, unsigned with) {
    (void)with;
    o8_f *sum = &element->state[0];
    /* Fresh state is zero and the sum only grows, so a lower bound serves as its first value. */
    *sum = o8_max(*sum, k[O8_ADAGRAD_INITIAL]) + element->grad * element->grad;
    return o8_over_root(element, element->grad, *sum, k);
}

O8_FN o8_rule_spec o8_adagrad_rule(unsigned with) {
    o8_rule_spec spec = o8_new_rule(O8_ADAGRAD, "adagrad", with);
    o8_set_state(&spec, 0, "sum", O8_LONG_SQUARES);
    spec.defaults = o8_adagrad_defaults;
    spec.prepare = o8_adagrad_prepare;
    spec.update = o8_adagrad_update;
    return spec;
}

#endif
