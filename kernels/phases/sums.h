/* Sums in one stated order, so that every back end gets the same bits. Term i is added to
 * accumulator i mod 256, in ascending order. Then accumulator j takes in j + 128, then j + 64, and
 * so on down to j + 1. That tree is the same if the accumulators are rotated. */
#ifndef O8_PHASES_SUMS_H
#define O8_PHASES_SUMS_H

#include "kernels/phases/cursor.h"

/* A team member's share: the accumulators of its own elements of a block. */
typedef struct o8_accumulators {
    double sum[O8_OWN_ELEMENTS];
} o8_accumulators;

O8_FN double *o8_accumulators_of(o8_accumulators *own, int chunk, int i) {
    return &own->sum[chunk * O8_CHUNK + i * O8_WIDTH];
}

/* The whole team calls it, and member 0 gets the result. */
O8_FN double o8_total(o8_accumulators *own) {
    for (int distance = O8_TEAM / 2; distance > 0; distance /= 2) {
        for (int j = 0; j < O8_OWN_ELEMENTS; j++)
            own->sum[j] += o8_team_shift_down(own->sum[j], distance);
    }
    O8_UNROLL
    for (int half = O8_OWN_ELEMENTS / 2; half > 0; half /= 2) {
        for (int j = 0; j < half; j++) own->sum[j] += own->sum[j + half];
    }
    return own->sum[0];
}

/* Likewise for one count from each member. */
O8_FN double o8_total_count(int own) {
    double count = own;
    for (int distance = O8_TEAM / 2; distance > 0; distance /= 2)
        count += o8_team_shift_down(count, distance);
    return count;
}

/* Of one column of `count` rows of O8_SUMS. */
O8_FN double o8_total_of_column(const double *column, int64_t count) {
    if (count <= 1) return count ? *column : 0;
    o8_accumulators own = O8_ZERO;
    for (int64_t first = o8_chunk_offset(0); first < count; first += O8_BLOCK_SIZE) {
        for (int j = 0; j < O8_OWN_ELEMENTS; j++)
            if (first + j < count) own.sum[j] += column[(first + j) * O8_SUMS];
    }
    return o8_total(&own);
}

O8_FN void o8_store_sums(double *sums, double first, double second) {
    if (o8_thread_in_team() != 0) return;
    sums[0] = first;
    sums[1] = second;
}

O8_FN double *o8_sums_of_tile(const o8_plan *plan, const o8_job *job, int64_t first_block) {
    return plan->tile_sums + (job->first_tile + first_block / O8_TILE_BLOCKS) * O8_SUMS;
}

O8_FN bool o8_measures_grad(const o8_plan *plan, const o8_job *job) {
    return plan->measures_all || job->history;
}

#endif
