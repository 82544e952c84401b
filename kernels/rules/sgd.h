/* SGD with momentum, in the form of torch.optim: the learning rate stays outside the buffer. */
#ifndef O8_RULES_SGD_H
#define O8_RULES_SGD_H

#include "kernels/rules/rule.h"

enum {
    O8_SGD_MOMENTUM = O8_RULE_COEFS,    /* buffer = [0] * buffer + [1] * grad */
    O8_SGD_BLEND = O8_SGD_MOMENTUM + 2, /* direction = [0] * buffer + [1] * grad */
    O8_SGD_COEFS = O8_SGD_BLEND + 2
};

O8_HOOK_FN void o8_sgd_defaults(o8_options *options) {
    options->lr = 1e-3;
    options->momentum = 0;
    options->dampening = 0;
    options->nesterov = false;
}

O8_HOOK_FN void o8_sgd_prepare(double *k, const o8_step_info *info) {
    const o8_options *options = info->options;
    k[O8_SGD_MOMENTUM] = options->momentum;
    k[O8_SGD_MOMENTUM + 1] = info->step == 1 ? 1 : 1 - options->dampening;
    k[O8_SGD_BLEND] = options->nesterov ? options->momentum : 1;
    k[O8_SGD_BLEND + 1] = options->nesterov ? 1 : 0;
}

O8_FN o8_f o8_sgd_direction(o8_f grad, o8_f *buffer, const o8_f *k, unsigned with) {
    if (!(with & O8_WITH_MOMENTUM)) return grad;
    *buffer = o8_average(*buffer, grad, k + O8_SGD_MOMENTUM);
    return o8_average(*buffer, grad, k + O8_SGD_BLEND);
}

O8_HOOK_FN o8_f o8_sgd_update(o8_element *element, const o8_f *k, unsigned with) {
    return o8_sgd_direction(element->grad, &element->state[0], k, with);
}

O8_FN o8_rule_spec o8_sgd_family(o8_rule rule, const char *name, unsigned with) {
    o8_rule_spec spec = o8_new_rule(rule, name, with);
    if (with & O8_WITH_MOMENTUM) o8_set_state(&spec, 0, "momentum_buffer", O8_SUMMAND);
    spec.defaults = o8_sgd_defaults;
    spec.prepare = o8_sgd_prepare;
    spec.update = o8_sgd_update;
    return spec;
}

O8_FN o8_rule_spec o8_sgd_rule(unsigned with) { return o8_sgd_family(O8_SGD, "sgd", with); }

#endif
