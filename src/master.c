#include "src/master.h"
#include "quant/half.h"
#include "src/error.h"
#include "src/param.h"
#include "src/tensor.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { SAMPLES = 32, PIECE_SIZE = 1 << 17, SIGN = 0x8000 };

static float value_of(unsigned half, o8_dtype dtype) {
    return o8_from_long_half((uint32_t)half << 16, dtype);
}

/* Casts differ: some truncate, some flush to zero, and some stop at the largest finite value. */
static bool is_rounding_of(uint16_t weight, o8_dtype dtype, float master) {
    unsigned magnitude = weight & (SIGN - 1U);
    float value = value_of(weight, dtype);
    if (isnan(value) || isnan(master)) return isnan(value) && isnan(master);
    if (magnitude == 0) return fabsf(master) < fmaxf(value_of(1, dtype), FLT_MIN);
    float outward = weight & SIGN ? -master : master;
    float above = isinf(value) ? INFINITY : value_of(magnitude + 1, dtype);
    return outward > value_of(magnitude - 1, dtype) && (outward < above || isinf(above));
}

static o8_status compare_element(uint16_t weight, o8_dtype dtype, float master, int64_t index) {
    if (is_rounding_of(weight, dtype, master)) return O8_OK;
    return O8_REFUSE("master does not match weight: element %" PRId64
                     " is %.9g, and its weight is %.9g. Give both the same values",
                     index, master, value_of(weight, dtype));
}

typedef struct piece {
    float master[PIECE_SIZE];
    uint16_t weight[PIECE_SIZE];
} piece;

static o8_status compare_pieces(o8_session *session, const o8_tensor *tensor, piece *host) {
    const uint16_t *weights = tensor->weight;
    int64_t size = o8_size_of(tensor);
    for (int64_t first = 0; first < size; first += PIECE_SIZE) {
        size_t count = (size_t)(size - first < PIECE_SIZE ? size - first : PIECE_SIZE);
        O8_TRY(session->backend->copy(session, host->master, tensor->master + first,
                                      count * sizeof *host->master));
        O8_TRY(session->backend->copy(session, host->weight, weights + first,
                                      count * sizeof *host->weight));
        for (size_t i = 0; i < count; i++)
            O8_TRY(compare_element(host->weight[i], tensor->dtype, host->master[i],
                                   first + (int64_t)i));
    }
    return O8_OK;
}

o8_status o8_compare_master(o8_session *session, const o8_tensor *tensor) {
    if (!tensor->master) return O8_OK;
    piece *host = malloc(sizeof *host);
    if (!host) return O8_NO_MEMORY;
    o8_status status = compare_pieces(session, tensor, host);
    free(host);
    return status;
}

/* The stride is odd, so that the samples do not keep to one column. A weight of zero passes, since
 * a caller may load only the master and leave it to the step to write the weights. */
o8_status o8_sample_master(const o8_tensor *tensor) {
    if (!tensor->master) return O8_OK;
    const uint16_t *weights = tensor->weight;
    int64_t size = o8_size_of(tensor);
    for (int64_t i = 0; i < size; i += (size / SAMPLES) | 1)
        if (weights[i] != 0)
            O8_TRY(compare_element(weights[i], tensor->dtype, tensor->master[i], i));
    return O8_OK;
}

static o8_status check_master(o8_device device, const o8_param *param, void *stream) {
    o8_whole_param whole;
    O8_TRY(o8_accept_param(param, &whole));
    O8_TRY(o8_check_tensor_pointers(&whole.tensor, &whole.options));
    o8_session session;
    O8_TRY(o8_open(&session, device, stream));
    o8_status status = o8_check_tensor_reach(&session, &whole.tensor);
    return o8_close(&session, status ? status : o8_compare_master(&session, &whole.tensor));
}

o8_status o8_master_check(o8_device device, const o8_param *param, void *stream) {
    O8_REQUIRE(param);
    return o8_blame(check_master(device, param, stream), param->tensor, O8_NO_INDEX);
}
