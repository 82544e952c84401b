/* What an update rule is.
 *
 * A step is w -= k[O8_STEP] * direction + k[O8_DECAY] * w. The rule supplies the direction and
 * keeps its state; unscaling, clipping, weight decay, the overflow test, codecs and rounding are
 * done for it. Its coefficients k are worked out once for each tensor and step, in double. */
#ifndef O8_RULES_RULE_H
#define O8_RULES_RULE_H

#include "kernels/plan.h"
#include "kernels/rules/powers.h"
#include "quant/format.h"
#include "simd/roots.h"

/* The options that call for other state arrays, and so for a variant of their rule. */
enum { O8_WITH_AMSGRAD = 1, O8_WITH_CENTERED = 2, O8_WITH_MOMENTUM = 4, O8_WITH_ALL = 7 };

typedef struct o8_element {
    o8_f weight;
    o8_f bare_grad; /* unscaled and clipped */
    o8_f grad;      /* with coupled weight decay too */
    o8_f state[O8_MAX_STATES];
    o8_watch *watch; /* for o8_over_root() */
} o8_element;

typedef struct o8_step_info {
    const o8_options *options;
    int64_t step; /* the one being taken, from 1 */
    o8_storage storage;
} o8_step_info;

typedef struct o8_rule_spec {
    o8_rule rule;
    const char *name;
    unsigned with; /* the O8_WITH_ options that this variant is for */

    int states;
    o8_kind kind[O8_MAX_STATES];
    const char *state_name[O8_MAX_STATES];
    bool follows_mean; /* the direction is just state 1, an O8_MEAN, over the root */

    /* Sets every option of its own, to zero too: that is how the rule says which it has. */
    void (*defaults)(o8_options *options);
    /* k[O8_STEP] arrives as the learning rate, and k[O8_EPS] as eps. */
    void (*prepare)(double *k, const o8_step_info *info);
    /* Advances the state and returns the direction. */
    o8_f (*update)(o8_element *element, const o8_f *k, unsigned with);

    /* For a rule that looks at the whole tensor first: `measure` sees each element after a trial
     * update and gives two terms, and `adjust` gets the sums of their squares. */
    void (*measure)(const o8_element *element, o8_f direction, const o8_f *k, o8_f *terms);
    void (*adjust)(double *k, const o8_step_info *info, const double *sums);
} o8_rule_spec;

O8_FN o8_rule_spec o8_new_rule(o8_rule rule, const char *name, unsigned with) {
    o8_rule_spec spec = O8_ZERO;
    spec.rule = rule;
    spec.name = name;
    spec.with = with;
    return spec;
}

/* In ascending order. A counted index would keep nvcc from folding the spec into constants. */
O8_FN void o8_set_state(o8_rule_spec *spec, int index, const char *name, o8_kind kind) {
    spec->kind[index] = kind;
    spec->state_name[index] = name;
    spec->states = index + 1;
}

O8_FN o8_formats o8_formats_of(const o8_rule_spec *spec, o8_storage storage) {
    o8_formats formats = O8_ZERO;
    formats.count = spec->states;
    formats.state[0] = o8_format_of(spec->kind[0], storage);
    formats.state[1] = o8_format_of(spec->kind[1], storage);
    formats.state[2] = o8_format_of(spec->kind[2], storage);
    return formats;
}

O8_FN bool o8_takes_roots(const o8_rule_spec *spec) {
    return spec->states > 0 && o8_holds_squares(spec->kind[0]);
}

/* Then state 0 is finite only if the gradient's square is, which spares a test of its own. */
O8_FN bool o8_shows_bad_grads(const o8_rule_spec *spec) {
    return o8_takes_roots(spec) && !(spec->with & O8_WITH_CENTERED);
}

/* An exponential average takes two coefficients in a row. 1 - beta is formed in double. */
O8_FN void o8_set_average(double *k, double beta) {
    k[0] = beta;
    k[1] = 1 - beta;
}

O8_FN o8_f o8_average(o8_f average, o8_f x, const o8_f *k) {
    return o8_fma(k[1], x, k[0] * average);
}

O8_FN o8_f o8_saturate(o8_f squares) { return o8_min(squares, o8_splat(O8_REAL_MAX)); }

O8_FN o8_f o8_over_root(const o8_element *element, o8_f x, o8_f squares, const o8_f *k) {
    return o8_quotient(element->watch, x, o8_root(element->watch, squares), k[O8_EPS]);
}

#endif
