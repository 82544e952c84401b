/* The measure phases, for one tile. Squares are summed in double, where none of them overflows or
 * vanishes. */
#ifndef O8_PHASES_MEASURE_H
#define O8_PHASES_MEASURE_H

#include "kernels/phases/operands.h"
#include "kernels/phases/sums.h"
#include "kernels/rules/table.h"

O8_FN double *o8_accumulators_of(o8_accumulators *own, int chunk, int i) {
    return &own->sum[chunk * O8_CHUNK + i * O8_WIDTH];
}

O8_FN void o8_measure_grad(const o8_plan *plan, uint32_t job_index, int64_t first_block) {
    const o8_job *job = &plan->jobs[job_index];
    if (!o8_measures_grad(plan, job)) return;
    const o8_floats grad = o8_plain_floats(job->grad, (o8_dtype)job->grad_dtype);
    o8_accumulators squares = O8_ZERO;
    int nonfinite = 0;
    o8_cursor cursor = o8_cursor_over(&job->state, first_block, O8_TILE_BLOCKS);
    O8_EACH_BLOCK (&cursor) {
        O8_EACH_CHUNK (chunk, &cursor) {
            o8_f g[O8_PACK];
            o8_load_floats(g, &grad, o8_place_of(&cursor, chunk, false));
            O8_EACH_VECTOR (i) {
                o8_mask finite = o8_is_finite(g[i]);
                nonfinite += O8_WIDTH - o8_count(finite);
                o8_add_squares(o8_accumulators_of(&squares, chunk, i),
                               o8_select(finite, g[i], o8_splat(0)));
            }
        }
    }
    double total = o8_total(&squares);
    o8_store_sums(o8_sums_of_tile(plan, job, first_block), total, o8_total_count(nonfinite));
}

O8_FN void o8_measure_rule_as(const o8_plan *plan, uint32_t job_index, int64_t first_block,
                              const o8_rule_spec *spec, o8_flavour flavour) {
    const o8_job *job = &plan->jobs[job_index];
    const o8_operands operands = o8_operands_of(job, flavour);
    const o8_formats formats = o8_formats_of(spec, o8_storage_of(flavour));
    o8_accumulators first = O8_ZERO;
    o8_accumulators second = O8_ZERO;
    o8_f k[O8_COEFS];
    o8_load_coefficients(k, &plan->decisions[job_index]);
    o8_cursor cursor = o8_cursor_over(&operands.state, first_block, O8_TILE_BLOCKS);
    O8_EACH_BLOCK (&cursor) {
        o8_block_scales scales = o8_load_scales(&operands.state, &formats, cursor.block);
        O8_EACH_CHUNK (chunk, &cursor) {
            o8_place place = o8_place_of(&cursor, chunk, false);
            o8_element elements[O8_PACK];
            o8_load_elements(elements, &operands, &formats, &scales, k, place);
            O8_EACH_VECTOR (i) {
                o8_f terms[O8_SUMS];
                o8_rule_terms(spec, &elements[i], k, terms);
                o8_add_squares(o8_accumulators_of(&first, chunk, i),
                               o8_clear_padding(terms[0], place, i));
                o8_add_squares(o8_accumulators_of(&second, chunk, i),
                               o8_clear_padding(terms[1], place, i));
            }
        }
    }
    double total = o8_total(&first);
    o8_store_sums(o8_sums_of_tile(plan, job, first_block), total, o8_total(&second));
}

O8_FN void o8_measure_rule(const o8_plan *plan, uint32_t job_index, int64_t first_block,
                           o8_rule_spec spec) {
    if (!spec.measure || plan->decisions[job_index].skip) return;
    o8_flavour flavour = (o8_flavour)plan->jobs[job_index].flavour;
    if (flavour == O8_FLAVOUR_plain)
        o8_measure_rule_as(plan, job_index, first_block, &spec, O8_FLAVOUR_plain);
    else if (flavour == O8_FLAVOUR_dynamic)
        o8_measure_rule_as(plan, job_index, first_block, &spec, O8_FLAVOUR_dynamic);
    else
        o8_measure_rule_as(plan, job_index, first_block, &spec, O8_FLAVOUR_adaptive);
}

#endif
