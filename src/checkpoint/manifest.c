/* The manifest: everything but the arrays, as JSON. Writing makes the checks that reading will, so
 * that a good checkpoint is never replaced by one that cannot be loaded. */
#include "src/checkpoint/checkpoint.h"
#include "src/checkpoint/json.h"
#include "src/config.h"
#include "src/options.h"

#define ALL (~0U)

#define FIELD(member, range) O8_FIELD(o8_tensor, member, range, 0)
static const o8_field tensor_table[] = {
    FIELD(dtype, o8_dtypes),     FIELD(rows, o8_counts),        FIELD(row_length, o8_counts),
    FIELD(first_row, o8_counts), FIELD(global_rows, o8_counts), FIELD(state_bits, o8_widths),
    FIELD(id, o8_any),
};
#undef FIELD

static const o8_field record_table[] = {O8_FIELD(o8_record, group, o8_counts, 0),
                                        O8_FIELD(o8_record, has_history, o8_flag, 0)};
static const o8_field state_table[] = {O8_FIELD(o8_state, bits, o8_any, 0),
                                       O8_FIELD(o8_state, codec, o8_codecs, 0)};
static const o8_fields record_fields = O8_FIELDS(record_table);
static const o8_fields tensor_fields = O8_FIELDS(tensor_table);
static const o8_fields state_fields = O8_FIELDS(state_table);

/* A record's object has its name and all of these. */
static const struct {
    const o8_fields *fields;
    size_t offset;
    const char *name;
} record_parts[] = {
    {&record_fields, 0, "tensor"},
    {&tensor_fields, offsetof(o8_record, tensor), "tensor"},
    {&state_fields, offsetof(o8_record, state), "state"},
    {&o8_header_fields, offsetof(o8_record, header), "header"},
};
enum { RECORD_PARTS = sizeof record_parts / sizeof *record_parts };

/* ---- Writing ------------------------------------------------------------------------------ */

/* These return the child, which the parent owns. Jansson takes NULL for either, and fails. */
static json_t *put(json_t *object, const char *key, json_t *child) {
    return json_object_set_new(object, key, child) ? NULL : child;
}

static json_t *append(json_t *array, json_t *child) {
    return json_array_append_new(array, child) ? NULL : child;
}

static o8_status write_group(json_t *object, const o8_options *options) {
    if (!put(object, "rule", json_string(o8_rule_name(options->rule)))) return O8_NO_MEMORY;
    return o8_write_fields(object, o8_option_fields, o8_rule_has(options->rule), options);
}

static o8_status write_record(json_t *object, const o8_record *record) {
    const char *name = record->tensor.name;
    if (!put(object, "name", name ? json_string(name) : json_null())) return O8_NO_MEMORY;
    for (int i = 0; i < RECORD_PARTS; i++) {
        const void *owner = (const char *)record + record_parts[i].offset;
        O8_TRY(o8_check_fields(*record_parts[i].fields, owner, record_parts[i].name));
        O8_TRY(o8_write_fields(object, *record_parts[i].fields, ALL, owner));
    }
    return O8_OK;
}

o8_status o8_write_manifest(const o8_checkpoint *checkpoint, json_t *manifest) {
    bool has_size = put(manifest, "block_size", json_integer(O8_BLOCK_SIZE));
    json_t *config = put(manifest, "config", json_object());
    json_t *step = put(manifest, "step_state", json_object());
    json_t *groups = put(manifest, "groups", json_array());
    json_t *tensors = put(manifest, "tensors", json_array());
    if (!has_size || !config || !step || !groups || !tensors) return O8_NO_MEMORY;
    O8_TRY(o8_write_fields(config, o8_config_fields, ALL, &checkpoint->config));
    O8_TRY(o8_check_fields(o8_step_state_fields, &checkpoint->step, "step_state"));
    O8_TRY(o8_write_fields(step, o8_step_state_fields, ALL, &checkpoint->step));
    for (size_t i = 0; i < checkpoint->group_count; i++)
        O8_TRY(write_group(append(groups, json_object()), &checkpoint->groups[i]));
    for (size_t i = 0; i < checkpoint->count; i++) {
        const o8_record *record = &checkpoint->records[i];
        O8_TRY(o8_blame(write_record(append(tensors, json_object()), record), &record->tensor, i));
    }
    return O8_OK;
}

/* ---- Reading ------------------------------------------------------------------------------ */

/* All that were asked for are there, so any more are unknown. */
static o8_status check_size(const json_t *object, size_t fields) {
    return json_object_size(object) == fields ? O8_OK : O8_REFUSE("a field is unknown");
}

static o8_status read_struct(const json_t *manifest, const char *key, o8_fields fields,
                             void *owner) {
    const json_t *object = json_object_get(manifest, key);
    o8_status status = o8_read_fields(object, fields, ALL, owner);
    if (status == O8_OK) status = check_size(object, o8_count_fields(fields, ALL));
    if (status != O8_OK) o8_prefix_error("%s", key);
    return status;
}

static o8_status read_group(const json_t *object, o8_options *options) {
    const char *name = json_string_value(json_object_get(object, "rule"));
    if (!name) return O8_REFUSE("rule is missing");
    o8_rule rule = 0;
    while (rule < O8_RULE_COUNT && strcmp(name, o8_rule_name(rule)) != 0) rule++;
    if (rule == O8_RULE_COUNT) return O8_REFUSE("the rule \"%.64s\" is unknown", name);
    *options = o8_default_options(rule);
    O8_TRY(o8_read_fields(object, o8_option_fields, o8_rule_has(rule), options));
    O8_TRY(check_size(object, 1 + o8_count_fields(o8_option_fields, o8_rule_has(rule))));
    o8_variant variant;
    return o8_check_options(options, &variant);
}

static o8_status read_record(const json_t *object, o8_record *record, size_t group_count) {
    const json_t *name = json_object_get(object, "name");
    record->tensor = o8_make_tensor(json_string_value(name), NULL, NULL, O8_F32, 0, 0);
    if (!json_is_string(name) && !json_is_null(name)) return O8_REFUSE("name is missing");
    size_t fields = 1;
    for (int i = 0; i < RECORD_PARTS; i++) {
        void *owner = (char *)record + record_parts[i].offset;
        O8_TRY(o8_read_fields(object, *record_parts[i].fields, ALL, owner));
        O8_TRY(o8_check_fields(*record_parts[i].fields, owner, record_parts[i].name));
        fields += o8_count_fields(*record_parts[i].fields, ALL);
    }
    record->tensor.grad_dtype = record->tensor.dtype;
    if (record->tensor.id == 0) return O8_REFUSE("id is 0");
    if ((size_t)record->group >= group_count) return O8_REFUSE("its group is not in the file");
    O8_TRY(check_size(object, fields));
    return o8_check_tensor_shape(&record->tensor);
}

static o8_status check_layout(o8_record *record, const o8_options *options) {
    o8_state stated = record->state;
    O8_TRY(o8_describe_record(record, options));
    if (stated.bits == record->state.bits && stated.codec == record->state.codec &&
        record->has_history == (record->state.history.bytes > 0))
        return O8_OK;
    return O8_REFUSE("bits, codec or has_history contradicts the options of its group");
}

static o8_status read_lists(o8_checkpoint *checkpoint, const json_t *groups,
                            const json_t *tensors) {
    if (json_array_size(groups) == 0) return O8_REFUSE("the manifest has no groups");
    if (!json_is_array(tensors) || json_array_size(tensors) != checkpoint->count)
        return O8_REFUSE("the manifest does not list the %zu tensors that the header announces",
                         checkpoint->count);
    O8_TRY(o8_reserve_records(checkpoint, json_array_size(groups), checkpoint->count));
    for (size_t i = 0; i < checkpoint->group_count; i++) {
        o8_status status = read_group(json_array_get(groups, i), &checkpoint->groups[i]);
        if (status != O8_OK) o8_prefix_error("group %zu", i);
        O8_TRY(status);
    }
    for (size_t i = 0; i < checkpoint->count; i++) {
        o8_record *record = &checkpoint->records[i];
        o8_status status = read_record(json_array_get(tensors, i), record, checkpoint->group_count);
        if (status == O8_OK) status = check_layout(record, &checkpoint->groups[record->group]);
        O8_TRY(o8_blame(status, &record->tensor, i));
    }
    return o8_index_records(checkpoint);
}

o8_status o8_read_manifest(o8_checkpoint *checkpoint, const json_t *manifest) {
    if (json_integer_value(json_object_get(manifest, "block_size")) != O8_BLOCK_SIZE)
        return O8_REFUSE("block_size is not %d", O8_BLOCK_SIZE);
    o8_config resolved;
    checkpoint->config = o8_default_config();
    O8_TRY(read_struct(manifest, "config", o8_config_fields, &checkpoint->config));
    O8_TRY(o8_resolve_config(&checkpoint->config, &resolved));
    O8_TRY(read_struct(manifest, "step_state", o8_step_state_fields, &checkpoint->step));
    O8_TRY(o8_check_fields(o8_step_state_fields, &checkpoint->step, "step_state"));
    O8_TRY(read_lists(checkpoint, json_object_get(manifest, "groups"),
                      json_object_get(manifest, "tensors")));
    return check_size(manifest, 5);
}
