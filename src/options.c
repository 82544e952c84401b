#include "src/options.h"
#include "kernels/rules/table.h"
#include "src/error.h"

static const o8_range percentile = {0, 100, "from 0 to 100", NULL};
static const char *const rounding_names[] = {"stochastic", "nearest", "residual8", "residual16",
                                             "master"};
static const o8_range rounding = {0, O8_ROUND_MASTER, "an o8_rounding", rounding_names};

#define FIELD(member, range, needs) O8_FIELD(o8_options, member, range, needs)
static const o8_field fields[] = {
    FIELD(lr, o8_amount, 0),
    FIELD(weight_decay, o8_amount, 0),
    FIELD(decoupled_weight_decay, o8_flag, 0),
    FIELD(maximize, o8_flag, 0),
    FIELD(beta1, o8_proper_fraction, O8_HAS_BETAS),
    FIELD(beta2, o8_proper_fraction, O8_HAS_BETAS),
    FIELD(eps, o8_amount, O8_HAS_EPS),
    FIELD(amsgrad, o8_flag, O8_HAS_AMSGRAD),
    FIELD(alpha, o8_amount, O8_HAS_ALPHA),
    FIELD(centered, o8_flag, O8_HAS_CENTERED),
    FIELD(momentum, o8_fraction, O8_HAS_MOMENTUM),
    FIELD(dampening, o8_fraction, O8_HAS_NESTEROV),
    FIELD(nesterov, o8_flag, O8_HAS_NESTEROV),
    FIELD(clip_thresh, o8_positive, O8_HAS_CLIP_THRESH),
    FIELD(lr_decay, o8_amount, O8_HAS_ACCUMULATOR),
    FIELD(initial_accumulator, o8_amount, O8_HAS_ACCUMULATOR),
    FIELD(beta3, o8_proper_fraction, O8_HAS_SLOW_AVERAGE),
    FIELD(alpha_warmup, o8_amount, O8_HAS_SLOW_AVERAGE),
    FIELD(beta3_warmup, o8_amount, O8_HAS_SLOW_AVERAGE),
    FIELD(trust_coefficient, o8_positive, O8_HAS_TRUST),
    FIELD(percentile_clipping, percentile, 0),
    FIELD(state_bits, o8_widths, 0),
    FIELD(min_8bit_size, o8_amount, 0),
    FIELD(codec, o8_codecs, 0),
    FIELD(rounding, rounding, 0),
};
const o8_fields o8_option_fields = O8_FIELDS(fields);

/* `with` is matched only in the flags that the rule has. */
static bool find_variant(o8_rule rule, unsigned with, o8_variant *variant) {
    if (rule == O8_ADAM) rule = O8_ADAMW;
#define TRY_VARIANT(name, row)                                                                     \
    if ((row).rule == rule && (row).with == (with & (row).has)) {                                  \
        *variant = (o8_variant){O8_VARIANT_##name, row};                                           \
        return true;                                                                               \
    }
    O8_VARIANTS(TRY_VARIANT)
    return false;
}

const char *o8_rule_name(o8_rule rule) {
    o8_variant variant;
    if (rule == O8_ADAM) return "adam";
    return find_variant(rule, 0, &variant) ? variant.spec.name : NULL;
}

unsigned o8_rule_has(o8_rule rule) {
    o8_variant variant;
    return find_variant(rule, 0, &variant) ? variant.spec.has : 0;
}

void o8_options_init(o8_options *options, size_t struct_size, o8_rule rule) {
    if (!options || struct_size < sizeof struct_size) return;
    memset(options, 0, struct_size);
    options->struct_size = struct_size;
    if (struct_size != sizeof *options) return; /* every function will say so */
    options->rule = rule;
    options->percentile_clipping = 100;
    options->min_8bit_size = 4096;
    o8_variant variant;
    if (find_variant(rule, 0, &variant)) variant.spec.defaults(options);
}

static o8_status check_combinations(const o8_options *options) {
    if (options->state_bits != 0 && options->state_bits != 8 && options->state_bits != 32)
        return O8_REFUSE("options.state_bits is %d, and must be 0, 8 or 32", options->state_bits);
    if (options->rule == O8_RMSPROP && options->alpha > 1)
        return O8_REFUSE("options.alpha is %g, and must be from 0 to 1", options->alpha);
    if (options->dampening > 0 && options->momentum == 0)
        return O8_REFUSE("options.dampening has no effect without momentum");
    if (options->nesterov && (options->momentum == 0 || options->dampening > 0))
        return O8_REFUSE("options.nesterov needs momentum, and no dampening");
    if (options->alpha_warmup > 0 && options->alpha == 0)
        return O8_REFUSE("options.alpha_warmup has no effect with alpha 0");
    if (options->beta3_warmup > 0 && options->beta3 <= options->beta1)
        return O8_REFUSE("options.beta3_warmup starts from beta1, and needs beta3 above it");
    return o8_check_array("options.lr_pointer", options->lr_pointer, false, sizeof(float));
}

o8_status o8_check_options(const o8_options *options, o8_variant *variant) {
    O8_REQUIRE_STRUCT(options, o8_default_options);
    if (!find_variant(options->rule, 0, variant))
        return O8_REFUSE("options.rule is %d, which is no rule", (int)options->rule);
    for (const o8_field *field = fields; field < o8_option_fields.end; field++) {
        if (!(field->needs & ~variant->spec.has))
            O8_TRY(o8_check_field(field, options, "options"));
        else if (o8_field_value(field, options) != 0)
            return O8_REFUSE("options.%s is set, but %s has no such option", field->name,
                             o8_rule_name(options->rule));
    }
    O8_TRY(check_combinations(options));
    unsigned with = (options->amsgrad ? O8_HAS_AMSGRAD : 0) |
                    (options->centered ? O8_HAS_CENTERED : 0) |
                    (options->momentum > 0 ? O8_HAS_MOMENTUM : 0);
    if (with) find_variant(options->rule, with, variant);
    return O8_OK;
}
