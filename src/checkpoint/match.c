#include "src/checkpoint/match.h"

#include <inttypes.h>
#include <stdlib.h>

#define MISMATCH(...) O8_FAIL(O8_CHECKPOINT_MISMATCH, __VA_ARGS__)

/* Refuses a tensor that `list` has and `other` has not. */
static o8_status find_all(const o8_checkpoint *list, const o8_checkpoint *other,
                          const char *complaint, size_t *places) {
    for (size_t i = 0; i < list->count; i++) {
        const o8_record *record = &list->records[i];
        const json_t *place = json_object_get(other->places, o8_key_of(record, "").text);
        if (!place) return o8_blame(MISMATCH("%s", complaint), &record->tensor, i);
        if (places) places[i] = (size_t)json_integer_value(place);
    }
    return O8_OK;
}

static o8_status compare_tensors(const o8_tensor *saved, const o8_tensor *own) {
    if (saved->dtype != own->dtype)
        return MISMATCH("its dtype is %s in the file, and %s in the optimizer",
                        o8_dtype_name(saved->dtype), o8_dtype_name(own->dtype));
    if (saved->rows != own->rows || saved->row_length != own->row_length)
        return MISMATCH("its shape is [%" PRId64 ", %" PRId64 "] in the file, and [%" PRId64
                        ", %" PRId64 "] in the optimizer",
                        saved->rows, saved->row_length, own->rows, own->row_length);
    if (saved->first_row != own->first_row || saved->global_rows != own->global_rows)
        return MISMATCH("its first_row and global_rows are %" PRId64 " and %" PRId64
                        " in the file, and %" PRId64 " and %" PRId64 " in the optimizer",
                        saved->first_row, saved->global_rows, own->first_row, own->global_rows);
    return O8_OK;
}

/* What a saved group takes from the handle. */
static o8_options inherit(o8_options group, const o8_options *own, bool convert) {
    group.lr_pointer = own->lr_pointer;
    if (!convert) return group;
    group.state_bits = own->state_bits;
    group.min_8bit_size = own->min_8bit_size;
    group.codec = own->codec;
    return group;
}

/* The groups may be numbered or cut otherwise than the handle's, so they inherit through their
 * tensors. A group that has not inherited yet is all zero. */
static o8_status settle_group(o8_options *group, o8_options wanted) {
    if (group->struct_size == 0) *group = wanted;
    if (group->lr_pointer != wanted.lr_pointer)
        return MISMATCH("the file has it in one group with a tensor that has another lr_pointer");
    if (group->state_bits != wanted.state_bits || group->min_8bit_size != wanted.min_8bit_size ||
        group->codec != wanted.codec)
        return MISMATCH("the file has it in one group with a tensor that is to be converted to "
                        "another state_bits, min_8bit_size or codec");
    return O8_OK;
}

static o8_status match_tensor(o8_match *match, size_t i, const o8_checkpoint *own,
                              const o8_checkpoint *saved, bool convert) {
    const o8_record *source = &saved->records[match->sources[i]], *present = &own->records[i];
    o8_options *group = &match->groups[source->group];
    O8_TRY(compare_tensors(&source->tensor, &present->tensor));
    O8_TRY(settle_group(
        group, inherit(saved->groups[source->group], &own->groups[present->group], convert)));
    o8_record *record = &match->records[i];
    *record = *source;
    record->tensor = present->tensor;
    record->tensor.id = source->tensor.id;
    if (!convert) record->tensor.state_bits = source->tensor.state_bits;
    if (o8_check_tensor_pointers(&record->tensor, group) != O8_OK)
        return MISMATCH("it was saved %s master weights, and was added %s them",
                        record->tensor.master ? "without" : "with",
                        record->tensor.master ? "with" : "without");
    return o8_describe_record(record, group);
}

static o8_status match_lists(o8_match *match, const o8_checkpoint *own, const o8_checkpoint *saved,
                             bool convert) {
    match->groups = o8_new_array(saved->group_count, sizeof *match->groups);
    match->records = o8_new_array(own->count, sizeof *match->records);
    match->sources = o8_new_array(own->count, sizeof *match->sources);
    if (!match->groups || !match->records || !match->sources) return O8_NO_MEMORY;
    O8_TRY(find_all(own, saved, "it is in the optimizer, but not in the file", match->sources));
    O8_TRY(find_all(saved, own, "it is in the file, but not in the optimizer", NULL));
    for (size_t i = 0; i < own->count; i++)
        O8_TRY(o8_blame(match_tensor(match, i, own, saved, convert), &own->records[i].tensor, i));
    for (size_t i = 0; i < saved->group_count; i++) {
        if (match->groups[i].struct_size) continue;
        /* With no tensor to go by, it goes by its number. */
        match->groups[i] = i < own->group_count
                               ? inherit(saved->groups[i], &own->groups[i], convert)
                               : saved->groups[i];
    }
    return O8_OK;
}

o8_status o8_match_checkpoint(o8_match *match, const o8_optimizer *optimizer,
                              const o8_checkpoint *saved, bool convert) {
    o8_checkpoint own = {0};
    o8_status status = o8_records_of(&own, optimizer);
    if (status == O8_OK) status = match_lists(match, &own, saved, convert);
    o8_clear_checkpoint(&own);
    return status;
}

void o8_clear_match(o8_match *match) {
    free(match->sources);
    free(match->records);
    free(match->groups);
}
