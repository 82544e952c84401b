/* Lion (Chen et al. 2023): the sign of a blend of gradient and momentum. */
#ifndef O8_RULES_LION_H
#define O8_RULES_LION_H

#include "kernels/rules/rule.h"

enum { O8_LION_BETA1 = O8_RULE_COEFS, O8_LION_BETA2 = O8_LION_BETA1 + 2 };

O8_HOOK_FN void o8_lion_defaults(o8_options *options) {
    options->lr = 1e-4;
    options->beta1 = 0.9;
    options->beta2 = 0.99;
    options->decoupled_weight_decay = true;
}

O8_HOOK_FN void o8_lion_prepare(double *k, const o8_step_info *info) {
    o8_set_average(k + O8_LION_BETA1, info->options->beta1);
    o8_set_average(k + O8_LION_BETA2, info->options->beta2);
    /* On a logarithmic grid the even dither shrinks a value by a 24th of the squared spacing in
     * each step, which is this much where a binade has 8 codes. It would weaken the momentum
     * against the gradient, so it is put back. */
    const double shrinkage = 0x1.6p-12;
    if (info->storage == O8_STORE_ADAPTIVE)
        k[O8_LION_BETA2] += fmin(shrinkage, k[O8_LION_BETA2 + 1] / 25);
}

O8_HOOK_FN o8_f o8_lion_update(o8_element *element, const o8_f *k, unsigned with) {
    (void)with;
    o8_f *m = &element->state[0];
    o8_f blend = o8_average(*m, element->grad, k + O8_LION_BETA1);
    *m = o8_average(*m, element->grad, k + O8_LION_BETA2);
    return o8_sign(blend);
}

O8_FN o8_rule_spec o8_lion_rule(unsigned with) {
    o8_rule_spec spec = o8_new_rule(O8_LION, "lion", with);
    o8_set_state(&spec, 0, "exp_avg", O8_SIGN_SOURCE);
    spec.defaults = o8_lion_defaults;
    spec.prepare = o8_lion_prepare;
    spec.update = o8_lion_update;
    return spec;
}

#endif
