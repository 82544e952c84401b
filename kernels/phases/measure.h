/* The phase that measures for a rule, for one tile. Squares are summed in double, where none of
 * them overflows or vanishes. */
#ifndef O8_PHASES_MEASURE_H
#define O8_PHASES_MEASURE_H

#include "kernels/phases/operands.h"
#include "kernels/phases/sums.h"

O8_FN void o8_measure_rule_as(const o8_plan *plan, uint32_t job_index, int64_t first_block,
                              const o8_rule_spec *spec, o8_storage storage) {
    const o8_job *job = &plan->jobs[job_index];
    o8_operands operands;
    o8_f k[O8_COEFS];
    o8_load_operands(&operands, k, plan, job_index, spec, o8_any_precisions(storage));
    o8_accumulators first = O8_ZERO;
    o8_accumulators second = O8_ZERO;
    o8_cursor cursor = o8_cursor_over(&operands.state, first_block, O8_TILE_BLOCKS);
    O8_EACH_BLOCK (&cursor) {
        o8_decoders decoders = o8_load_decoders(&operands.state, &operands.formats, cursor.block);
        O8_EACH_CHUNK (chunk, &cursor) {
            o8_position position = o8_position_of(&cursor, chunk);
            o8_element elements[O8_PACK];
            o8_load_chunk(elements, &operands, &decoders, position);
            O8_EACH_VECTOR (i) {
                o8_f terms[O8_SUMS];
                o8_rule_terms(spec, &elements[i], k, terms);
                o8_add_squares(o8_accumulators_of(&first, chunk, i),
                               o8_clear_padding(terms[0], position, i));
                o8_add_squares(o8_accumulators_of(&second, chunk, i),
                               o8_clear_padding(terms[1], position, i));
            }
        }
    }
    double total = o8_total(&first);
    o8_store_sums(o8_sums_of_tile(plan, job, first_block), total, o8_total(&second));
}

O8_FN void o8_measure_rule(const o8_plan *plan, uint32_t job_index, int64_t first_block,
                           o8_rule_spec spec) {
    if (!spec.measure || plan->decisions[job_index].skip) return;
    int storage = plan->jobs[job_index].storage;
    if (storage == O8_STORE_PLAIN)
        o8_measure_rule_as(plan, job_index, first_block, &spec, O8_STORE_PLAIN);
    else if (storage == O8_STORE_DYNAMIC)
        o8_measure_rule_as(plan, job_index, first_block, &spec, O8_STORE_DYNAMIC);
    else
        o8_measure_rule_as(plan, job_index, first_block, &spec, O8_STORE_ADAPTIVE);
}

#endif
