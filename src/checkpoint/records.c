/* The list of saved tensors, and the keys that they go by. */
#include "src/checkpoint/checkpoint.h"
#include "src/state.h"

#include <stdio.h>
#include <stdlib.h>

void *o8_new_array(size_t count, size_t size) { return calloc(count ? count : 1, size); }

o8_status o8_reserve_records(o8_checkpoint *checkpoint, size_t group_count, size_t count) {
    checkpoint->groups = o8_new_array(group_count, sizeof *checkpoint->groups);
    checkpoint->records = o8_new_array(count, sizeof *checkpoint->records);
    if (!checkpoint->groups || !checkpoint->records) return O8_NO_MEMORY;
    checkpoint->group_count = group_count;
    checkpoint->count = count;
    return O8_OK;
}

o8_status o8_describe_record(o8_record *record, const o8_options *options) {
    o8_options needs = *options;
    o8_variant variant;
    /* A history outlasts the clipping that it was made for, in case that is turned on again. */
    if (record->has_history) needs.percentile_clipping = 0;
    O8_TRY(o8_describe_state(&record->state, &record->tensor, &needs));
    O8_TRY(o8_check_options(options, &variant));
    record->formats = o8_formats_of(&variant.spec, o8_state_storage(&record->state));
    return O8_OK;
}

/* No part has a slash, so the last one ends the name, and a key without one belongs to no name. */
o8_key o8_key_of(const o8_record *record, const char *part) {
    o8_key key;
    if (record->tensor.name)
        (void)snprintf(key.text, sizeof key.text, "%s/%s", record->tensor.name, part);
    else
        (void)snprintf(key.text, sizeof key.text, "#%zu:%s", record->unnamed_before, part);
    return key;
}

static o8_status check_name(const char *name) {
    if (strlen(name) > O8_LONGEST_NAME)
        return O8_REFUSE("the name is over the limit of %d bytes", O8_LONGEST_NAME);
    json_error_t error = {0}; /* Jansson sets no code when it runs out of memory here */
    json_t *text = json_pack_ex(&error, 0, "s", name);
    if (!text && json_error_code(&error) == json_error_invalid_utf8)
        return O8_REFUSE("the name is not UTF-8");
    if (!text) return O8_NO_MEMORY;
    json_decref(text);
    return O8_OK;
}

static o8_status index_record(json_t *places, const o8_record *record, size_t place) {
    if (record->tensor.name) O8_TRY(check_name(record->tensor.name));
    o8_key key = o8_key_of(record, "");
    const json_t *other = json_object_get(places, key.text);
    if (other)
        return O8_REFUSE("tensor %lld has the same name, and checkpoints match tensors by name",
                         json_integer_value(other));
    return json_object_set_new(places, key.text, json_integer((json_int_t)place)) ? O8_NO_MEMORY
                                                                                  : O8_OK;
}

o8_status o8_index_records(o8_checkpoint *checkpoint) {
    checkpoint->places = json_object();
    if (!checkpoint->places) return O8_NO_MEMORY;
    size_t unnamed = 0;
    for (size_t i = 0; i < checkpoint->count; i++) {
        o8_record *record = &checkpoint->records[i];
        record->unnamed_before = unnamed;
        unnamed += !record->tensor.name;
        O8_TRY(o8_blame(index_record(checkpoint->places, record, i), &record->tensor, i));
    }
    return O8_OK;
}

o8_status o8_records_of(o8_checkpoint *checkpoint, const o8_optimizer *optimizer) {
    if (optimizer->count > O8_MOST_SAVED_TENSORS)
        return O8_REFUSE("the optimizer has %zu tensors, over a checkpoint's limit of %d",
                         optimizer->count, O8_MOST_SAVED_TENSORS);
    O8_TRY(o8_reserve_records(checkpoint, optimizer->group_count, optimizer->count));
    checkpoint->config = optimizer->config;
    memcpy(checkpoint->groups, optimizer->groups, optimizer->group_count * sizeof(o8_options));
    for (size_t i = 0; i < optimizer->count; i++) {
        const o8_entry *entry = &optimizer->entries[i];
        o8_record *record = &checkpoint->records[i];
        record->tensor = entry->tensor;
        record->group = (int64_t)entry->group;
        record->has_history = entry->state.history.bytes > 0;
        O8_TRY(o8_describe_record(record, &optimizer->groups[entry->group]));
        record->state = entry->state;
    }
    return o8_index_records(checkpoint);
}

void o8_clear_checkpoint(o8_checkpoint *checkpoint) {
    free(checkpoint->checksums);
    free(checkpoint->arrays);
    json_decref(checkpoint->names);
    json_decref(checkpoint->places);
    free(checkpoint->records);
    free(checkpoint->groups);
}

o8_status o8_blame_file(o8_status status, const char *path) {
    if (status != O8_OK) o8_prefix_error("checkpoint \"%.255s\"", path);
    return status;
}
