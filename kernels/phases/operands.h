/* A job as a kernel holds it: in locals, with whatever its flavour fixes replaced by constants. */
#ifndef O8_PHASES_OPERANDS_H
#define O8_PHASES_OPERANDS_H

#include "kernels/phases/element.h"
#include "kernels/phases/floats.h"
#include "kernels/phases/state.h"

typedef struct o8_operands {
    o8_floats weight, grad;
    o8_blocks state;
    bool regular;
} o8_operands;

O8_FN o8_storage o8_storage_of(o8_flavour flavour) {
    if (flavour == O8_FLAVOUR_plain) return O8_STORE_PLAIN;
    return flavour == O8_FLAVOUR_dynamic ? O8_STORE_DYNAMIC : O8_STORE_ADAPTIVE;
}

O8_FN o8_operands o8_operands_of(const o8_job *job, o8_flavour flavour) {
    o8_operands operands = {job->weight, o8_plain_floats(job->grad, (o8_dtype)job->grad_dtype),
                            job->state, flavour < O8_FLAVOUR_adaptive};
    if (!operands.regular) return operands;
    operands.weight.rounding = O8_ROUND_STOCHASTIC;
    operands.weight.dtype = o8_regular_weight(flavour);
    operands.grad.dtype = o8_regular_grad(flavour, operands.grad.dtype);
    return operands;
}

O8_FN void o8_load_coefficients(o8_f *k, const o8_decision *decision) {
    O8_UNROLL
    for (int i = 0; i < O8_COEFS; i++) k[i] = o8_splat(decision->k.f32[i]);
}

O8_FN void o8_load_elements(o8_element *elements, const o8_operands *operands,
                            const o8_formats *formats, const o8_block_scales *scales, const o8_f *k,
                            o8_place place) {
    o8_staging weight_staging;
    o8_staging grad_staging;
    const void *weight_bytes = o8_fetch_floats(&weight_staging, &operands->weight, place);
    const void *grad_bytes = o8_fetch_floats(&grad_staging, &operands->grad, place);
    o8_f state[O8_PACK][O8_MAX_STATES] = O8_ZERO;
    o8_f weight[O8_PACK];
    o8_f grad[O8_PACK];
    o8_load_state(state, &operands->state, formats, scales, k[O8_PREVIOUS_EPS], place);
    o8_read_floats(weight, weight_bytes, &operands->weight, place);
    o8_read_floats(grad, grad_bytes, &operands->grad, place);
    O8_EACH_VECTOR (i) {
        o8_set_element(&elements[i], weight[i], grad[i], k);
        O8_EACH_STATE(O8_MAX_STATES, elements[i].state[s] = state[i][s]);
    }
}

#endif
