/* RMSprop (Hinton 2012), with the momentum and centering of Graves (2013). */
#ifndef O8_RULES_RMSPROP_H
#define O8_RULES_RMSPROP_H

#include "kernels/rules/rule.h"

enum {
    O8_RMSPROP_ALPHA = O8_RULE_COEFS,
    O8_RMSPROP_VARIANCE = O8_RMSPROP_ALPHA + 2,
    O8_RMSPROP_MOMENTUM = O8_RMSPROP_VARIANCE + 2
};

O8_HOOK_FN void o8_rmsprop_defaults(o8_options *options) {
    options->lr = 1e-2;
    options->alpha = 0.99;
    options->eps = 1e-8;
    options->momentum = 0;
    options->centered = false;
}

O8_HOOK_FN void o8_rmsprop_prepare(double *k, const o8_step_info *info) {
    double alpha = info->options->alpha;
    o8_set_average(k + O8_RMSPROP_ALPHA, alpha);
    k[O8_RMSPROP_VARIANCE] = alpha;
    k[O8_RMSPROP_VARIANCE + 1] = alpha * (1 - alpha);
    k[O8_RMSPROP_MOMENTUM] = info->options->momentum;
}

O8_HOOK_FN o8_f o8_rmsprop_update(o8_element *element, const o8_f *k, unsigned with) {
    o8_f *v = &element->state[0];
    if (with & O8_WITH_CENTERED) {
        /* The variance itself is kept: a difference of two rounded averages can go negative. */
        o8_f *mean = &element->state[1];
        o8_f deviation = element->grad - *mean; /* may be huge where the gradient is not */
        *v = o8_saturate(o8_average(*v, deviation * deviation, k + O8_RMSPROP_VARIANCE));
        *mean = o8_average(*mean, element->grad, k + O8_RMSPROP_ALPHA);
    } else {
        *v = o8_average(*v, element->grad * element->grad, k + O8_RMSPROP_ALPHA);
    }
    o8_f direction = o8_over_root(element, element->grad, *v, k);
    if (!(with & O8_WITH_MOMENTUM)) return direction;
    o8_f *buffer = &element->state[with & O8_WITH_CENTERED ? 2 : 1];
    *buffer = o8_fma(k[O8_RMSPROP_MOMENTUM], *buffer, direction);
    return *buffer;
}

O8_FN o8_rule_spec o8_rmsprop_rule(unsigned with) {
    o8_rule_spec spec = o8_new_rule(O8_RMSPROP, "rmsprop", with);
    bool centered = with & O8_WITH_CENTERED;
    o8_set_state(&spec, 0, centered ? "variance" : "square_avg", O8_SQUARES);
    /* The mean's error adds to the variance, and at 8 bits would swamp a steady gradient's. */
    if (centered) o8_set_state(&spec, 1, "grad_avg", O8_LONG_MEAN);
    if (with & O8_WITH_MOMENTUM)
        o8_set_state(&spec, centered ? 2 : 1, "momentum_buffer", O8_NORMALIZED);
    spec.defaults = o8_rmsprop_defaults;
    spec.prepare = o8_rmsprop_prepare;
    spec.update = o8_rmsprop_update;
    return spec;
}

#endif
