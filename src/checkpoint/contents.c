/* Finds what no step could have written. Any code and any residual is possible. */
#include "kernels/phases/percentile.h"
#include "kernels/phases/scales.h"
#include "src/checkpoint/checkpoint.h"

/* Without an early exit, so that they are vectorised. */
static bool floats_are_sound(const float *x, size_t count, bool is_signed) {
    float least = is_signed ? -FLT_MAX : 0;
    int sound = 1;
    for (size_t i = 0; i < count; i++) sound &= (x[i] >= least) & (x[i] <= FLT_MAX);
    return sound;
}

static bool doubles_are_sound(const double *x, size_t count, bool is_signed) {
    double least = is_signed ? -DBL_MAX : 0;
    int sound = 1;
    for (size_t i = 0; i < count; i++) sound &= (x[i] >= least) & (x[i] <= DBL_MAX);
    return sound;
}

static bool scales_are_sound(const uint32_t *words, size_t count, const o8_formats *formats) {
    int sound = 1;
    for (size_t i = 0; i < count; i++) sound &= words[i] < O8_INFINITY_BITS;
    if (formats->state[0].code != O8_CODE_RANGE) return sound;
    size_t stride = (size_t)o8_scale_words(formats);
    for (size_t i = 0; i < count; i += stride) {
        o8_scales block = {{words[i], words[i + 1]}};
        o8_scale scale = o8_scale_of(&block, o8_format_of(O8_SQUARES, O8_STORE_ADAPTIVE), 0);
        sound &= (scale.top <= O8_LARGEST_ROOT) & (254 * scale.step <= scale.top);
    }
    return sound;
}

static bool history_is_sound(const o8_history *history) {
    int length = o8_history_length(history->recorded);
    bool seen[O8_NORM_HISTORY] = {false};
    for (int i = 0; i < length; i++) {
        double least = i ? history->norm[i - 1] : DBL_TRUE_MIN;
        int arrival = history->arrival[i];
        if (!(history->norm[i] >= least && history->norm[i] <= DBL_MAX)) return false;
        if (arrival >= length || seen[arrival]) return false;
        seen[arrival] = true;
    }
    return history->recorded <= (uint64_t)1 << 62;
}

const char *o8_find_flaw(const o8_array *array, const void *data, size_t bytes) {
    const o8_record *record = array->record;
    if (array->part == O8_PART_HISTORY)
        return history_is_sound(data) ? NULL : "is no sorted list of gradient norms";
    if (array->part == O8_PART_SCALES)
        return scales_are_sound(data, bytes / sizeof(uint32_t), &record->formats)
                   ? NULL
                   : "has a scale that is negative, not finite or out of range";
    if (array->part == O8_PART_RESIDUAL || record->state.bits == 8) return NULL;
    bool is_signed = record->formats.state[array->part].is_signed;
    bool sound = record->state.bits == 32
                     ? floats_are_sound(data, bytes / sizeof(float), is_signed)
                     : doubles_are_sound(data, bytes / sizeof(double), is_signed);
    return sound ? NULL : "has a value that is not finite, or a negative square";
}
