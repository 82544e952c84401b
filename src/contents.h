/* The values that state can hold, for all that load it. */
#ifndef O8_SRC_CONTENTS_H
#define O8_SRC_CONTENTS_H

#include "src/device.h"
#include "src/options.h"

extern const o8_fields o8_header_fields, o8_step_state_fields;

/* The arrays of a state. */
typedef enum o8_part {
    O8_PART_VALUES, /* one for each state array */
    O8_PART_SCALES = O8_MAX_STATES,
    O8_PART_RESIDUAL,
    O8_PART_HISTORY,
    O8_PART_COUNT
} o8_part;

const o8_buffer *o8_part_buffer(const o8_state *state, o8_part part);
const char *o8_part_name(const o8_state *state, o8_part part);

/* NULL if steps can lead to these bytes of the part, or else what is wrong. They are in host
 * memory, and are whole blocks of scales, a whole history, or whole elements. */
const char *o8_find_flaw(const o8_state *state, const o8_formats *formats, o8_part part,
                         const void *data, size_t bytes);
const char *o8_find_flaw_in_doubles(const double *x, size_t count, bool is_signed);

/* Of all buffers of a state, in device memory. */
o8_status o8_check_contents(o8_session *session, const o8_state *state, const o8_formats *formats);

#endif
