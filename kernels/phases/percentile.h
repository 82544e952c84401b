/* Percentile clipping. The history stays sorted, so a step costs one scan and one shift. */
#ifndef O8_PHASES_PERCENTILE_H
#define O8_PHASES_PERCENTILE_H

#include "kernels/plan.h"

#include <math.h>

/* Where a new norm goes, and which entry makes room: the oldest, or a free one at the end. */
typedef struct o8_insertion {
    int to, gap;
} o8_insertion;

O8_FN int o8_history_length(uint64_t recorded) {
    return recorded < O8_NORM_HISTORY ? (int)recorded : O8_NORM_HISTORY;
}

O8_FN o8_insertion o8_find_insertion(const o8_history *history, double norm) {
    int length = o8_history_length(history->recorded);
    int arrival = (int)(history->recorded % O8_NORM_HISTORY);
    o8_insertion insertion = {0, length < O8_NORM_HISTORY ? length : 0};
    for (int i = 0; i < length; i++) {
        insertion.to += history->norm[i] < norm;
        if (history->arrival[i] == arrival) insertion.gap = i;
    }
    if (insertion.gap < insertion.to) insertion.to--;
    return insertion;
}

/* The present index of what will be at `rank`, for a rank other than the new norm's. */
O8_FN int o8_index_before(o8_insertion insertion, int rank) {
    if (insertion.gap <= rank && rank < insertion.to) return rank + 1;
    return insertion.to < rank && rank <= insertion.gap ? rank - 1 : rank;
}

O8_FN void o8_insert(o8_history *history, o8_insertion insertion, double norm) {
    for (int rank = insertion.gap; rank != insertion.to;) {
        int from = o8_index_before(insertion, rank);
        history->norm[rank] = history->norm[from];
        history->arrival[rank] = history->arrival[from];
        rank = from;
    }
    history->norm[insertion.to] = norm;
    history->arrival[insertion.to] = (uint8_t)(history->recorded++ % O8_NORM_HISTORY);
}

/* The factor for a gradient of this norm. A zero norm is not recorded: it is normal for a first
 * gradient, and would then erase the later ones. */
O8_FN double o8_percentile_factor(o8_history *history, double norm, int percentile, bool record) {
    if (!(norm > 0 && norm < INFINITY)) return 1;
    o8_insertion insertion = o8_find_insertion(history, norm);
    int rank = percentile * o8_history_length(history->recorded + 1) / O8_NORM_HISTORY;
    double limit = rank == insertion.to ? norm : history->norm[o8_index_before(insertion, rank)];
    if (record) o8_insert(history, insertion, norm);
    return limit < norm ? limit / norm : 1;
}

#endif
