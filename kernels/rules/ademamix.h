/* AdEMAMix (Pagliardini et al. 2024): Adam with a second, much slower average of the gradient. */
#ifndef O8_RULES_ADEMAMIX_H
#define O8_RULES_ADEMAMIX_H

#include "kernels/rules/adam.h"

enum { O8_ADEMAMIX_BETA3 = O8_ADAM_COEFS, O8_ADEMAMIX_ALPHA = O8_ADEMAMIX_BETA3 + 2 };

O8_HOOK_FN void o8_ademamix_defaults(o8_options *options) {
    o8_adam_defaults(options);
    options->beta3 = 0.9999;
    options->alpha = 5;
    options->alpha_warmup = 0;
    options->beta3_warmup = 0;
}

/* The half-life of an average is proportional to this. */
O8_FN double o8_memory_of(double beta) { return beta > 0 ? -1 / o8_log(beta) : 0; }

/* Over the warm-up, the half-life grows linearly from beta1's to beta3's. */
O8_FN double o8_ademamix_beta3(const o8_options *options, int64_t step) {
    if (step >= options->beta3_warmup) return options->beta3;
    double done = (double)step / (double)options->beta3_warmup;
    double memory = (1 - done) * o8_memory_of(options->beta1) + done * o8_memory_of(options->beta3);
    return memory > 1.0 / 700 ? o8_exp(-1 / memory) : 0;
}

O8_HOOK_FN void o8_ademamix_prepare(double *k, const o8_step_info *info) {
    const o8_options *options = info->options;
    double alpha = options->alpha;
    if (info->step < options->alpha_warmup)
        alpha *= (double)info->step / (double)options->alpha_warmup;
    o8_adam_correct_bias(k, info);
    o8_set_average(k + O8_ADEMAMIX_BETA3, o8_ademamix_beta3(options, info->step));
    /* The slow average gets no bias correction, so the one in the step size is undone. */
    k[O8_ADEMAMIX_ALPHA] = alpha * o8_bias_correction(options->beta1, info->step);
}

O8_HOOK_FN o8_f o8_ademamix_update(o8_element *element, const o8_f *k, unsigned with) {
    o8_f fast = o8_adam_update(element, k, with);
    o8_f *slow = &element->state[2];
    *slow = o8_average(*slow, element->grad, k + O8_ADEMAMIX_BETA3);
    return o8_fma(k[O8_ADEMAMIX_ALPHA], o8_over_root(element, *slow, element->state[0], k), fast);
}

O8_FN o8_rule_spec o8_ademamix_rule(unsigned with) {
    o8_rule_spec spec = o8_adam_family(O8_ADEMAMIX, "ademamix", with);
    o8_set_state(&spec, 2, "exp_avg_slow", O8_LONG_MEAN);
    spec.follows_mean = false;
    spec.defaults = o8_ademamix_defaults;
    spec.prepare = o8_ademamix_prepare;
    spec.update = o8_ademamix_update;
    return spec;
}

#endif
