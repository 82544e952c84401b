/* A job as a kernel holds it: in locals, with whatever the kernel fixes replaced by constants. */
#ifndef O8_PHASES_OPERANDS_H
#define O8_PHASES_OPERANDS_H

#include "kernels/phases/catalog.h"
#include "kernels/phases/element.h"
#include "kernels/phases/floats.h"
#include "kernels/phases/state.h"

/* The rule and its coefficients lie outside. Compilers must resolve the rule's function pointers
 * early, to inline them, and cannot while they share a struct with arrays that loops index. */
typedef struct o8_operands {
    o8_formats formats;
    o8_floats weight, grad;
    o8_blocks state;
    const o8_f *k;
    uint32_t first_index; /* its low bits are all that the dither needs */
    o8_dither_keys keys;
} o8_operands;

O8_FN void o8_load_operands(o8_operands *operands, o8_f k[O8_COEFS], const o8_plan *plan,
                            uint32_t job_index, const o8_rule_spec *rule, o8_precisions fixed) {
    const o8_job *job = &plan->jobs[job_index];
    const o8_decision *decision = &plan->decisions[job_index];
    o8_assume_global(job);
    o8_assume_global(decision);
    operands->formats = o8_formats_of(rule, fixed.storage);
    operands->weight = job->weight;
    operands->grad = o8_plain_floats(job->grad, (o8_dtype)job->grad_dtype);
    operands->state = job->state;
    if (fixed.is_specialized) {
        operands->weight.dtype = fixed.weight;
        operands->weight.rounding = fixed.rounding;
        operands->grad.dtype = fixed.grad;
    }
    O8_UNROLL
    for (int i = 0; i < O8_COEFS; i++) k[i] = o8_splat(decision->k.f32[i]);
    operands->k = k;
    operands->first_index = (uint32_t)job->first_index;
    operands->keys = decision->keys;
}

O8_FN void o8_advance_array(void **array, int width, int64_t elements) {
    *array = (char *)*array + elements * width;
}

/* Moves all arrays' starts on. */
O8_FN void o8_advance_operands(o8_operands *operands, int64_t blocks, int64_t elements) {
    const o8_formats *formats = &operands->formats;
    o8_floats *weight = &operands->weight;
    int extra_width = o8_extra_width(weight->rounding);
    o8_advance_array(&weight->data, o8_float_width(weight), elements);
    if (extra_width) o8_advance_array(&weight->extra, extra_width, elements);
    o8_advance_array(&operands->grad.data, o8_float_width(&operands->grad), elements);
    O8_EACH_STATE(formats->count,
                  o8_advance_array(&operands->state.values[s],
                                   o8_code_width(formats->state[s].code), elements));
    if (o8_scale_words(formats)) operands->state.scales += blocks * o8_scale_words(formats);
    operands->first_index += (uint32_t)elements;
}

/* A chunk's bytes, from all arrays. Fetching and reading are apart so that a GPU has all its loads
 * under way before it waits for one. */
typedef struct o8_fetched_chunk {
    o8_fetched_floats weight, grad;
    o8_fetched_state state;
} o8_fetched_chunk;

O8_FN void o8_fetch_chunk(o8_fetched_chunk *fetched, const o8_operands *operands,
                          o8_position position) {
    o8_fetch_floats(&fetched->weight, &operands->weight, position);
    o8_fetch_floats(&fetched->grad, &operands->grad, position);
    o8_fetch_state(&fetched->state, &operands->state, &operands->formats, position);
}

O8_FN void o8_read_chunk(o8_element *elements, const o8_fetched_chunk *fetched,
                         const o8_operands *operands, const o8_decoders *decoders,
                         o8_position position) {
    o8_f state[O8_PACK][O8_MAX_STATES] = O8_ZERO;
    o8_f weight[O8_PACK];
    o8_f grad[O8_PACK];
    o8_read_state(state, &fetched->state, &operands->state, &operands->formats, decoders,
                  operands->k[O8_PREVIOUS_EPS], position);
    o8_read_floats(weight, &fetched->weight, &operands->weight, position);
    o8_read_floats(grad, &fetched->grad, &operands->grad, position);
    O8_EACH_VECTOR (i) {
        o8_set_element(&elements[i], weight[i], grad[i], operands->k);
        O8_EACH_STATE(O8_MAX_STATES, elements[i].state[s] = state[i][s]);
    }
}

O8_FN void o8_load_chunk(o8_element *elements, const o8_operands *operands,
                         const o8_decoders *decoders, o8_position position) {
    o8_fetched_chunk fetched;
    o8_fetch_chunk(&fetched, operands, position);
    o8_read_chunk(elements, &fetched, operands, decoders, position);
}

#endif
