/* Overlap among strided views. They may interleave, as even and odd columns do, so where their
 * spans meet, each element is marked in a bitmap. */
#include "src/error.h"

#include <stdlib.h>

enum { MOST_DIMS = 64 };

typedef struct span {
    uintptr_t begin, end; /* equal for a view without elements */
    const o8_view *view;
} span;

typedef struct bitmap {
    uint64_t *words;
    uintptr_t begin;
    size_t unit; /* the bytes that a bit stands for */
} bitmap;

static const char *name_of(const o8_view *view) { return view->name ? view->name : "a view"; }

static o8_status measure(const o8_view *view, span *found) {
    uintptr_t begin = (uintptr_t)view->data;
    *found = (span){begin, begin, view};
    if (view->dims < 0 || view->dims > MOST_DIMS || view->element_bytes == 0 ||
        (view->dims > 0 && !(view->sizes && view->strides)))
        return O8_REFUSE("%.200s needs element_bytes, and sizes and strides for 0 to %d dims",
                         name_of(view), MOST_DIMS);
    uintptr_t extent = 1, part = 0;
    bool overflows = false, is_empty = false;
    for (int dim = 0; dim < view->dims; dim++) {
        if (view->sizes[dim] < 0 || view->strides[dim] < 0)
            return O8_REFUSE("%.200s has a negative size or stride", name_of(view));
        is_empty |= view->sizes[dim] == 0;
        overflows |= __builtin_mul_overflow(view->sizes[dim] - 1, view->strides[dim], &part) ||
                     __builtin_add_overflow(extent, part, &extent);
    }
    if (is_empty) return O8_OK;
    if (overflows || __builtin_mul_overflow(extent, view->element_bytes, &part) ||
        __builtin_add_overflow(begin, part, &found->end))
        return O8_REFUSE("%.200s reaches past the end of memory", name_of(view));
    return O8_OK;
}

/* It cannot if each stride passes over all that the smaller ones reach. */
static bool may_overlap_itself(const o8_view *view) {
    for (int dim = 0; dim < view->dims; dim++) {
        uint64_t reach = 0;
        for (int other = 0; other < view->dims; other++)
            if (other != dim && view->strides[other] <= view->strides[dim])
                reach += (uint64_t)(view->sizes[other] - 1) * (uint64_t)view->strides[other];
        if (view->sizes[dim] > 1 && (uint64_t)view->strides[dim] <= reach) return true;
    }
    return false;
}

static bool mark_element(const bitmap *map, size_t first_bit, size_t bits) {
    for (size_t bit = first_bit; bit < first_bit + bits; bit++) {
        uint64_t mask = (uint64_t)1 << bit % 64;
        if (map->words[bit / 64] & mask) return false;
        map->words[bit / 64] |= mask;
    }
    return true;
}

/* False at the first element that was marked before, so the time is bound by the map's size. */
static bool mark_view(const bitmap *map, const o8_view *view) {
    int64_t index[MOST_DIMS] = {0};
    size_t bits = view->element_bytes / map->unit;
    size_t at = ((uintptr_t)view->data - map->begin) / map->unit;
    while (mark_element(map, at, bits)) {
        int dim = view->dims - 1;
        for (; dim >= 0 && ++index[dim] == view->sizes[dim]; dim--) {
            at -= (size_t)(view->sizes[dim] - 1) * (size_t)view->strides[dim] * bits;
            index[dim] = 0;
        }
        if (dim < 0) return true;
        at += (size_t)view->strides[dim] * bits;
    }
    return false;
}

static o8_status check_cluster(const span *spans, size_t count, uintptr_t end) {
    if (count == 1 && !may_overlap_itself(spans->view)) return O8_OK;
    size_t offsets = 0;
    for (size_t i = 0; i < count; i++)
        offsets |= spans[i].view->element_bytes | (spans[i].begin - spans->begin);
    bitmap map = {.begin = spans->begin, .unit = offsets & -offsets};
    map.words = calloc((end - map.begin) / map.unit / 64 + 1, sizeof *map.words);
    if (!map.words) return O8_NO_MEMORY;
    size_t marked = 0;
    while (marked < count && mark_view(&map, spans[marked].view)) marked++;
    free(map.words);
    if (marked == count) return O8_OK;
    const o8_view *culprit = spans[marked].view;
    const char *victim =
        may_overlap_itself(culprit) ? "itself or another tensor" : "another tensor";
    return O8_REFUSE("%.200s overlaps %s", name_of(culprit), marked == 0 ? "itself" : victim);
}

static int by_begin(const void *a, const void *b) {
    const span *x = a, *y = b;
    if (x->begin != y->begin) return x->begin < y->begin ? -1 : 1;
    return x->view < y->view ? -1 : x->view > y->view;
}

static o8_status check_spans(const o8_view *views, size_t count, span *spans) {
    size_t used = 0;
    for (size_t i = 0; i < count; i++) {
        O8_TRY(measure(&views[i], &spans[used]));
        used += spans[used].end > spans[used].begin;
    }
    qsort(spans, used, sizeof *spans, by_begin);
    for (size_t first = 0, next = 0; first < used; first = next) {
        uintptr_t end = spans[first].end;
        for (next = first + 1; next < used && spans[next].begin < end; next++)
            if (spans[next].end > end) end = spans[next].end;
        O8_TRY(check_cluster(spans + first, next - first, end));
    }
    return O8_OK;
}

o8_status o8_views_check(const o8_view *views, size_t count) {
    if (count == 0) return O8_OK;
    O8_REQUIRE(views);
    span *spans = calloc(count, sizeof *spans);
    if (!spans) return O8_NO_MEMORY;
    o8_status status = check_spans(views, count, spans);
    free(spans);
    return status;
}
