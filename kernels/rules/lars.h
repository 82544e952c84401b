/* LARS (You et al. 2017): SGD on a gradient that is stretched to a share of the weight's norm. */
#ifndef O8_RULES_LARS_H
#define O8_RULES_LARS_H

#include "kernels/rules/sgd.h"

enum { O8_LARS_TRUST = O8_SGD_COEFS };

O8_HOOK_FN void o8_lars_defaults(o8_options *options) {
    o8_sgd_defaults(options);
    options->lr = 1;
    options->momentum = 0.9;
    options->trust_coefficient = 1e-3;
}

O8_HOOK_FN void o8_lars_measure(const o8_element *element, o8_f direction, const o8_f *k,
                                o8_f *terms) {
    (void)direction, (void)k;
    terms[0] = element->weight;
    terms[1] = element->bare_grad;
}

O8_HOOK_FN void o8_lars_adjust(double *k, const o8_step_info *info, const double *sums) {
    double weight_norm = sqrt(sums[0]);
    double grad_norm = sqrt(sums[1]);
    k[O8_LARS_TRUST] = 1;
    if (weight_norm > 0 && grad_norm > 0)
        k[O8_LARS_TRUST] = info->options->trust_coefficient * weight_norm /
                           (grad_norm + k[O8_COUPLED_DECAY] * weight_norm);
}

O8_HOOK_FN o8_f o8_lars_update(o8_element *element, const o8_f *k, unsigned with) {
    return o8_sgd_direction(k[O8_LARS_TRUST] * element->grad, &element->state[0], k, with);
}

O8_FN o8_rule_spec o8_lars_rule(unsigned with) {
    o8_rule_spec spec = o8_sgd_family(O8_LARS, "lars", with);
    spec.defaults = o8_lars_defaults;
    spec.update = o8_lars_update;
    spec.measure = o8_lars_measure;
    spec.adjust = o8_lars_adjust;
    return spec;
}

#endif
