/* LAMB (You et al. 2020): AdamW's update, decay included, stretched to the norm of the weight. */
#ifndef O8_RULES_LAMB_H
#define O8_RULES_LAMB_H

#include "kernels/rules/adam.h"

enum { O8_LAMB_CORRECTION = O8_ADAM_COEFS, O8_LAMB_DECAY };

O8_HOOK_FN void o8_lamb_defaults(o8_options *options) {
    o8_adam_defaults(options);
    options->eps = 1e-6;
    options->weight_decay = 1e-2;
}

O8_HOOK_FN void o8_lamb_prepare(double *k, const o8_step_info *info) {
    k[O8_LAMB_CORRECTION] = o8_adam_correct_bias(k, info);
    k[O8_LAMB_DECAY] = info->options->weight_decay - k[O8_COUPLED_DECAY];
}

O8_HOOK_FN void o8_lamb_measure(const o8_element *element, o8_f direction, const o8_f *k,
                                o8_f *terms) {
    terms[0] = element->weight;
    terms[1] = o8_fma(k[O8_LAMB_DECAY], element->weight, k[O8_LAMB_CORRECTION] * direction);
}

O8_HOOK_FN void o8_lamb_adjust(double *k, const o8_step_info *info, const double *sums) {
    (void)info;
    double trust = sums[0] > 0 && sums[1] > 0 ? sqrt(sums[0]) / sqrt(sums[1]) : 1;
    k[O8_STEP] *= trust;
    k[O8_DECAY] *= trust;
}

O8_FN o8_rule_spec o8_lamb_rule(unsigned with) {
    o8_rule_spec spec = o8_adam_family(O8_LAMB, "lamb", with);
    spec.defaults = o8_lamb_defaults;
    spec.prepare = o8_lamb_prepare;
    spec.measure = o8_lamb_measure;
    spec.adjust = o8_lamb_adjust;
    return spec;
}

#endif
