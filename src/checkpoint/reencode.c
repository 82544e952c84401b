#include "src/checkpoint/reencode.h"
#include "src/checkpoint/file.h"

#include <stdlib.h>

/* The scratch has a lane for each part up to the scales, then one for each array as fp32. */
enum {
    SLICE_ELEMENTS = 1 << 18,
    LANE_BYTES = SLICE_ELEMENTS * sizeof(float),
    CODED_PARTS = O8_PART_SCALES + 1
};

/* Whole rows, or whole blocks of one row. */
typedef struct slice {
    int64_t rows, row_length;
    int64_t first_element, first_block;
} slice;

bool o8_needs_reencoding(const o8_record *source, const o8_record *target) {
    /* Arrays of 16 bits an element are the same under both codecs. */
    for (int s = 0; s < source->formats.count; s++)
        if (source->formats.state[s].code != target->formats.state[s].code)
            return o8_size_of(&source->tensor) > 0;
    return false;
}

char *o8_new_scratch(void) { return malloc((size_t)(CODED_PARTS + O8_MAX_STATES) * LANE_BYTES); }

static void *lane(const o8_reencoder *self, int number) {
    return self->scratch + (size_t)number * LANE_BYTES;
}

/* Returns the bytes of a part that lie in the slice, and their offset in that part. */
static size_t locate(const o8_record *record, o8_part part, slice cut, size_t *offset) {
    if (o8_part_buffer(&record->state, part)->bytes == 0) return 0;
    bool of_blocks = part == O8_PART_SCALES;
    size_t unit = of_blocks ? sizeof(uint32_t) * (size_t)o8_scale_words(&record->formats)
                            : (size_t)o8_code_width(record->formats.state[part].code);
    *offset = unit * (size_t)(of_blocks ? cut.first_block : cut.first_element);
    return unit * (size_t)(of_blocks ? o8_block_count(cut.rows, cut.row_length)
                                     : cut.rows * cut.row_length);
}

static o8_conversion conversion_of(const o8_reencoder *self, const o8_record *record, slice cut,
                                   o8_direction direction) {
    o8_conversion conversion = {
        .direction = direction,
        .formats = record->formats,
        .state = {.scales = lane(self, O8_PART_SCALES),
                  .rows = cut.rows,
                  .row_length = cut.row_length},
        .header = &record->header,
        .ratio_eps = record->header.ratio_eps,
    };
    for (int s = 0; s < record->formats.count; s++) {
        conversion.state.values[s] = lane(self, s);
        conversion.plain[s] = o8_plain_floats(lane(self, CODED_PARTS + s), O8_F32);
    }
    return conversion;
}

static o8_status decode_slice(o8_reencoder *self, o8_session *host, const o8_record *source,
                              slice cut) {
    const o8_checkpoint *saved = self->saved;
    for (o8_part part = 0; part <= O8_PART_SCALES; part++) {
        size_t offset = 0, bytes = locate(source, part, cut, &offset);
        O8_TRY(o8_read_at(saved->file, lane(self, (int)part), bytes,
                          saved->data_start + source->offsets[part] + offset));
        self->digest = o8_checksum(lane(self, (int)part), bytes, self->digest);
    }
    o8_conversion decoding = conversion_of(self, source, cut, O8_DECODE);
    return host->backend->convert(host, &decoding);
}

static o8_status encode_slice(const o8_reencoder *self, o8_session *host, const o8_record *target,
                              slice cut, bool is_trial) {
    uint64_t rejected = 0;
    o8_conversion encoding = conversion_of(self, target, cut, is_trial ? O8_CHECK : O8_ENCODE);
    encoding.rejected = &rejected;
    O8_TRY(host->backend->convert(host, &encoding));
    if (rejected) return O8_FAIL(O8_CHECKPOINT_MISMATCH, "it has state too large to be converted");
    for (o8_part part = 0; part <= O8_PART_SCALES && !is_trial; part++) {
        size_t offset = 0, bytes = locate(target, part, cut, &offset);
        if (bytes == 0) continue;
        char *memory = o8_part_buffer(&target->state, part)->data;
        O8_TRY(self->device->backend->copy(self->device, memory + offset, lane(self, (int)part),
                                           bytes));
    }
    return O8_OK;
}

/* Goes by the 8-bit side's rows. The other is plain, or has the same. */
static o8_status run_slices(o8_reencoder *self, o8_session *host, const o8_record *source,
                            const o8_record *target, bool is_trial) {
    const o8_state *shape = source->state.bits == 8 ? &source->state : &target->state;
    int64_t length = shape->row_length;
    int64_t most_rows = length < SLICE_ELEMENTS ? SLICE_ELEMENTS / length : 1;
    slice cut = {0};
    for (int64_t row = 0; row < shape->rows; row += most_rows)
        for (int64_t column = 0; column < length; column += SLICE_ELEMENTS) {
            cut.rows = shape->rows - row < most_rows ? shape->rows - row : most_rows;
            cut.row_length = length - column < SLICE_ELEMENTS ? length - column : SLICE_ELEMENTS;
            O8_TRY(decode_slice(self, host, source, cut));
            O8_TRY(encode_slice(self, host, target, cut, is_trial));
            cut.first_element += cut.rows * cut.row_length;
            cut.first_block += o8_block_count(cut.rows, cut.row_length);
        }
    return O8_OK;
}

o8_status o8_reencode(o8_reencoder *self, const o8_record *source, const o8_record *target,
                      bool is_trial) {
    o8_device cpu = self->device->device;
    cpu.kind = O8_CPU;
    cpu.index = 0;
    o8_session host;
    O8_TRY(o8_open(&host, cpu, NULL));
    return o8_close(&host, run_slices(self, &host, source, target, is_trial));
}
