/* Finds what no step could have written. Any code and any residual is possible. */
#include "src/contents.h"
#include "kernels/phases/percentile.h"
#include "kernels/phases/scales.h"
#include "src/error.h"
#include "src/param.h"
#include "src/tensor.h"

#include <math.h>
#include <stdlib.h>

#define FIELD(member, ...) O8_FIELD(o8_step_state, member, __VA_ARGS__)
static const o8_field step_table[] = {
    FIELD(grad_norm, O8_BOUNDS(0, INFINITY, "0 or more")),
    FIELD(skipped_steps, O8_COUNTER),
    FIELD(nonfinite, O8_ANY_UINT64),
    FIELD(finite_streak, O8_COUNTER),
    FIELD(loss_scale, O8_POSITIVE),
    FIELD(last_skipped, O8_FLAG),
};
#undef FIELD
const o8_fields o8_step_state_fields = O8_FIELDS(step_table);

static const o8_field header_table[] = {O8_FIELD(o8_state_header, step, O8_COUNTER),
                                        O8_FIELD(o8_state_header, nonfinite, O8_ANY_UINT64),
                                        O8_FIELD(o8_state_header, ratio_eps, O8_AMOUNT)};
const o8_fields o8_header_fields = O8_FIELDS(header_table);

const o8_buffer *o8_part_buffer(const o8_state *state, o8_part part) {
    switch (part) {
    case O8_PART_SCALES: return &state->scales;
    case O8_PART_RESIDUAL: return &state->residual;
    case O8_PART_HISTORY: return &state->history;
    default: return &state->values[part];
    }
}

const char *o8_part_name(const o8_state *state, o8_part part) {
    switch (part) {
    case O8_PART_SCALES: return "scales";
    case O8_PART_RESIDUAL: return "residual";
    case O8_PART_HISTORY: return "history";
    default: return state->names[part];
    }
}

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

static const char bad_value[] = "has a value that is not finite, or a negative square";

const char *o8_find_flaw_in_doubles(const double *x, size_t count, bool is_signed) {
    return doubles_are_sound(x, count, is_signed) ? NULL : bad_value;
}

static bool scales_are_sound(const uint32_t *words, size_t count, const o8_formats *formats) {
    int sound = 1;
    for (size_t i = 0; i < count; i++) sound &= words[i] < O8_INFINITY_BITS;
    if (formats->state[0].code == O8_CODE_DEEP)
        for (size_t i = 0; i < count; i++) sound &= (words[i] & 0xffffU) <= O8_MOST_EXTRA_BINADES;
    if (!o8_has_step(formats)) return sound;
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

static bool may_hold_any_bytes(const o8_state *state, o8_part part) {
    return part == O8_PART_RESIDUAL || (part < O8_PART_SCALES && state->bits == 8);
}

const char *o8_find_flaw(const o8_state *state, const o8_formats *formats, o8_part part,
                         const void *data, size_t bytes) {
    if (may_hold_any_bytes(state, part)) return NULL;
    if (part == O8_PART_HISTORY)
        return history_is_sound(data) ? NULL : "is no sorted list of gradient norms";
    if (part == O8_PART_SCALES)
        return scales_are_sound(data, bytes / sizeof(uint32_t), formats)
                   ? NULL
                   : "has a scale that is negative, not finite or out of range";
    bool is_signed = formats->state[part].is_signed;
    bool sound = state->bits == 32 ? floats_are_sound(data, bytes / sizeof(float), is_signed)
                                   : doubles_are_sound(data, bytes / sizeof(double), is_signed);
    return sound ? NULL : bad_value;
}

enum { PIECE_BYTES = 3 << 18 }; /* whole blocks of one, two or three scale words */

static o8_status check_part(o8_session *session, const o8_state *state, const o8_formats *formats,
                            o8_part part, void *piece) {
    const o8_buffer *buffer = o8_part_buffer(state, part);
    if (buffer->bytes == 0 || may_hold_any_bytes(state, part)) return O8_OK;
    O8_TRY(o8_check_reach(session, o8_part_name(state, part), buffer->data));
    for (size_t at = 0; at < buffer->bytes; at += PIECE_BYTES) {
        size_t bytes = buffer->bytes - at < PIECE_BYTES ? buffer->bytes - at : PIECE_BYTES;
        O8_TRY(session->backend->copy(session, piece, (const char *)buffer->data + at, bytes));
        const char *flaw = o8_find_flaw(state, formats, part, piece, bytes);
        if (flaw) return O8_REFUSE("%s %s", o8_part_name(state, part), flaw);
    }
    return O8_OK;
}

o8_status o8_check_contents(o8_session *session, const o8_state *state, const o8_formats *formats) {
    o8_state_header header;
    O8_TRY(o8_check_reach(session, "header", state->header.data));
    O8_TRY(session->backend->copy(session, &header, state->header.data, sizeof header));
    O8_TRY(o8_check_fields(o8_header_fields, &header, "header"));
    void *piece = malloc(PIECE_BYTES);
    if (!piece) return O8_NO_MEMORY;
    o8_status status = O8_OK;
    for (o8_part part = 0; part < O8_PART_COUNT && status == O8_OK; part++)
        status = check_part(session, state, formats, part, piece);
    free(piece);
    return status;
}

static o8_status check_state(o8_device device, const o8_param *param, void *stream) {
    o8_whole_param whole;
    O8_TRY(o8_accept_param(param, &whole));
    o8_session session;
    O8_TRY(o8_open(&session, device, stream));
    return o8_close(&session, o8_check_contents(&session, &whole.state, &whole.formats));
}

o8_status o8_state_check(o8_device device, const o8_param *param, void *stream) {
    O8_REQUIRE(param);
    return o8_blame(check_state(device, param, stream), param->tensor, O8_NO_INDEX);
}

o8_status o8_step_state_check(const o8_step_state *step_state) {
    O8_REQUIRE(step_state);
    o8_step_state started = *step_state;
    if (started.loss_scale == 0) started.loss_scale = 1; /* it stands for the first scale */
    return o8_check_fields(o8_step_state_fields, &started, "step_state");
}
