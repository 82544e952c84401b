/* StableAdamW (Wortsman et al. 2023): AdamW that slows a tensor down while its gradient is larger
 * than its second moment expects. */
#ifndef O8_RULES_STABLE_ADAMW_H
#define O8_RULES_STABLE_ADAMW_H

#include "kernels/rules/adam.h"

O8_HOOK_FN void o8_stable_adamw_defaults(o8_options *options) {
    o8_adam_defaults(options);
    options->lr = 2e-3;
    options->beta2 = 0.99;
    options->eps = 1e-6;
    options->weight_decay = 0.2;
    options->clip_thresh = 1;
}

O8_HOOK_FN void o8_stable_adamw_measure(const o8_element *element, o8_f direction, const o8_f *k,
                                        o8_f *terms) {
    (void)direction;
    terms[0] = element->grad / o8_max(o8_sqrt(element->state[0]), k[O8_EPS]);
    terms[1] = o8_splat(1); /* counts the usable elements, over all shards */
}

O8_HOOK_FN void o8_stable_adamw_adjust(double *k, const o8_step_info *info, const double *sums) {
    double correction = o8_bias_correction(info->options->beta2, info->step);
    double rms = sums[1] > 0 ? sqrt(sums[0] * correction / sums[1]) : 0;
    double excess = rms / info->options->clip_thresh;
    if (excess > 1) {
        k[O8_STEP] /= excess;
        k[O8_DECAY] /= excess;
    }
}

O8_FN o8_rule_spec o8_stable_adamw_rule(unsigned with) {
    o8_rule_spec spec = o8_adam_family(O8_STABLE_ADAMW, "stable_adamw", with);
    spec.defaults = o8_stable_adamw_defaults;
    spec.measure = o8_stable_adamw_measure;
    spec.adjust = o8_stable_adamw_adjust;
    return spec;
}

#endif
