/* Reads and writes a tensor's state and master weights as fp32. */
#include "src/convert.h"
#include "src/param.h"
#include "src/state.h"
#include "src/struct_size.h"
#include "src/tensor.h"

#include <inttypes.h>

/* Leaves room for the count to grow. */
#define MOST_STEPS ((int64_t)1 << 62)

o8_status o8_state_read_header(o8_device device, const o8_state *state, o8_state_header *header,
                               void *stream) {
    O8_REQUIRE_STRUCT(state, sizeof *state, o8_state_describe);
    O8_REQUIRE(header);
    O8_TRY(o8_check_array("state.header", state->header.data, true, 8));
    o8_session session;
    O8_TRY(o8_open(&session, device, stream));
    return o8_close(&session,
                    session.backend->copy(&session, header, state->header.data, sizeof *header));
}

static o8_status check_float_param(const o8_param *param, o8_whole_param *whole) {
    O8_TRY(o8_accept_param(param, whole));
    O8_TRY(o8_check_tensor_pointers(&whole->tensor, &whole->options));
    if (whole->tensor.dtype == O8_F64)
        return O8_REFUSE(
            "dtype is f64, whose weights and state are plain doubles that fp32 cannot hold");
    return O8_OK;
}

static o8_status describe_state(o8_conversion *conversion, const o8_param *param,
                                const float *const *values) {
    static const char *const names[O8_MAX_STATES] = {"values[0]", "values[1]", "values[2]"};
    o8_whole_param whole;
    O8_TRY(check_float_param(param, &whole));
    O8_REQUIRE(values);
    conversion->formats = whole.formats;
    conversion->state = o8_state_blocks(param->state);
    conversion->header = param->state->header.data;
    conversion->ratio_eps = o8_ratio_eps_for(0, &whole.options);
    bool needed = conversion->direction == O8_ENCODE && o8_size_of(param->tensor) > 0;
    for (int s = 0; s < whole.state.count && s < O8_MAX_STATES; s++) {
        O8_TRY(o8_check_array(names[s], values[s], needed, sizeof(float)));
        conversion->plain[s] = o8_plain_floats((void *)values[s], O8_F32);
    }
    return O8_OK;
}

static o8_status convert(o8_device device, const o8_conversion *conversion, const char *plain_name,
                         void *stream) {
    o8_session session;
    O8_TRY(o8_open(&session, device, stream));
    return o8_close(&session, o8_run_conversion(&session, conversion, plain_name));
}

o8_status o8_state_to_f32(o8_device device, const o8_param *param,
                          float *const values[O8_MAX_STATES], void *stream) {
    O8_REQUIRE(param);
    o8_conversion conversion = {.direction = O8_DECODE};
    o8_status status = describe_state(&conversion, param, (const float *const *)values);
    return o8_blame(status ? status : convert(device, &conversion, "values", stream), param->tensor,
                    O8_NO_INDEX);
}

static o8_status replace_state(o8_session *session, const o8_conversion *conversion,
                               void *stored_header, int64_t step) {
    o8_state_header header;
    O8_TRY(session->backend->copy(session, &header, stored_header, sizeof header));
    O8_TRY(o8_encode_strictly(session, conversion, "values"));
    header.step = step;
    header.ratio_eps = conversion->ratio_eps;
    return session->backend->copy(session, stored_header, &header, sizeof header);
}

static o8_status state_from_f32(o8_device device, const o8_param *param, const float *const *values,
                                int64_t step, void *stream) {
    o8_conversion conversion = {.direction = O8_ENCODE};
    O8_TRY(describe_state(&conversion, param, values));
    if (step < 0 || step > MOST_STEPS)
        return O8_REFUSE("step is %" PRId64 ", outside 0 to 2^62", step);
    o8_session session;
    O8_TRY(o8_open(&session, device, stream));
    return o8_close(&session,
                    replace_state(&session, &conversion, param->state->header.data, step));
}

o8_status o8_state_from_f32(o8_device device, const o8_param *param,
                            const float *const values[O8_MAX_STATES], int64_t step, void *stream) {
    O8_REQUIRE(param);
    return o8_blame(state_from_f32(device, param, values, step, stream), param->tensor,
                    O8_NO_INDEX);
}

static o8_status copy_master(o8_device device, const o8_param *param, float *master, bool sets,
                             void *stream) {
    o8_whole_param whole;
    O8_TRY(check_float_param(param, &whole));
    int64_t size = o8_size_of(param->tensor);
    O8_TRY(o8_check_array("master", master, size > 0, sizeof(float)));
    o8_floats kept = o8_weights_of(&whole.param);
    if (kept.rounding == O8_ROUND_STOCHASTIC) kept.rounding = O8_ROUND_NEAREST;
    o8_conversion conversion = {.direction = O8_COPY, .state = {.rows = 1, .row_length = size}};
    conversion.plain[sets] = kept;
    conversion.plain[!sets] = o8_plain_floats(master, O8_F32);
    return convert(device, &conversion, "master or weight", stream);
}

o8_status o8_master_get(o8_device device, const o8_param *param, float *master, void *stream) {
    O8_REQUIRE(param);
    return o8_blame(copy_master(device, param, master, false, stream), param->tensor, O8_NO_INDEX);
}

o8_status o8_master_set(o8_device device, const o8_param *param, const float *master,
                        void *stream) {
    O8_REQUIRE(param);
    return o8_blame(copy_master(device, param, (float *)master, true, stream), param->tensor,
                    O8_NO_INDEX);
}
