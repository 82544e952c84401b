#include "src/param.h"
#include "src/error.h"
#include "src/state.h"
#include "src/tensor.h"

o8_status o8_accept_param(const o8_param *param, o8_whole_param *whole) {
    O8_TRY(o8_accept_options(param->options, &whole->options, &whole->variant));
    O8_TRY(o8_complete_tensor(param->tensor, &whole->tensor));
    whole->param = (o8_param){&whole->tensor, &whole->options, param->state};
    O8_TRY(o8_check_state_layout(&whole->param, &whole->variant, &whole->state));
    for (int number = 0; number < O8_STATE_BUFFERS; number++) {
        o8_buffer *buffer = (o8_buffer *)o8_state_buffer(&whole->state, number);
        if (buffer->bytes) buffer->data = o8_state_buffer(param->state, number)->data;
    }
    whole->param.state = &whole->state;
    whole->formats = o8_formats_of(&whole->variant.spec, o8_state_storage(&whole->state));
    return O8_OK;
}

size_t o8_completion_bytes(size_t count) {
    return count * (sizeof(o8_param) + sizeof(o8_tensor) + sizeof(o8_options));
}

static bool is_complete(const o8_param *param) {
    return param->tensor && param->tensor->struct_size == sizeof(o8_tensor) && param->options &&
           param->options->struct_size == sizeof(o8_options);
}

o8_status o8_complete_params(const o8_param **params, size_t count, void *room) {
    const o8_param *given = *params;
    size_t complete = 0;
    while (complete < count && is_complete(&given[complete])) complete++;
    if (complete == count) return O8_OK;
    o8_param *copies = room;
    o8_tensor *tensors = (o8_tensor *)(copies + count);
    o8_options *options = (o8_options *)(tensors + count);
    for (size_t i = 0; i < count; i++) {
        /* Neighbours go on sharing their options, which are then checked once. */
        bool shares = i > 0 && given[i].options == given[i - 1].options;
        copies[i] =
            (o8_param){&tensors[i], shares ? copies[i - 1].options : &options[i], given[i].state};
        o8_status status = o8_complete_tensor(given[i].tensor, &tensors[i]);
        if (status == O8_OK && !shares) status = o8_complete_options(given[i].options, &options[i]);
        O8_TRY(o8_blame(status, given[i].tensor, i));
    }
    *params = copies;
    return O8_OK;
}
