/* Options and settings, listed, read and set by name. */
#include "src/config.h"
#include "src/error.h"
#include "src/options.h"

static const o8_field *find(const char *name) {
    const o8_field *field = o8_find_field(o8_option_fields, name);
    return field ? field : o8_find_field(o8_config_fields, name);
}

const o8_option *o8_option_at(size_t index) {
    size_t options = (size_t)(o8_option_fields.end - o8_option_fields.begin);
    size_t settings = (size_t)(o8_config_fields.end - o8_config_fields.begin);
    if (index < options) return &o8_option_fields.begin[index].about;
    return index - options < settings ? &o8_config_fields.begin[index - options].about : NULL;
}

const o8_option *o8_option_named(const char *name) {
    const o8_field *field = find(name);
    return field ? &field->about : NULL;
}

bool o8_rule_has_option(o8_rule rule, const char *name) {
    const o8_field *field = find(name);
    return field && o8_rule_name(rule) && o8_rule_has_field(rule, field);
}

static o8_status find_of_kind(const char *name, bool of_step, const o8_field **field) {
    O8_REQUIRE(name);
    *field = find(name);
    if (!*field) return O8_REFUSE("no option is called \"%.64s\"", name);
    if ((*field)->about.of_step == of_step) return O8_OK;
    return O8_REFUSE(of_step ? "%s is an option of a group, not a setting of the whole step"
                             : "%s is a setting of the whole step, not an option of a group",
                     name);
}

static o8_status find_option(const o8_options *options, const char *name, o8_options *whole,
                             const o8_field **field) {
    o8_variant variant;
    O8_TRY(o8_complete_options(options, whole));
    O8_TRY(o8_find_variant(whole->rule, 0, &variant));
    O8_TRY(find_of_kind(name, false, field));
    if (o8_rule_has_field(whole->rule, *field)) return O8_OK;
    return O8_REFUSE("options.%s: %s has no such option", name, o8_rule_name(whole->rule));
}

static o8_status find_setting(const o8_config *config, const char *name, o8_config *whole,
                              const o8_field **field) {
    O8_REQUIRE(config);
    O8_TRY(o8_complete_config(config, whole));
    return find_of_kind(name, true, field);
}

static o8_status copy_back(const o8_field *field, void *owner, size_t size, const void *whole) {
    if (field->offset + field->bytes > size)
        return O8_REFUSE("%s is newer than the header that the struct comes from",
                         field->about.name);
    memcpy((char *)owner + field->offset, (const char *)whole + field->offset, field->bytes);
    return O8_OK;
}

o8_status o8_options_get(const o8_options *options, const char *name, o8_value *value) {
    o8_options whole;
    const o8_field *field = NULL;
    O8_REQUIRE(value);
    O8_TRY(find_option(options, name, &whole, &field));
    *value = o8_get_field(field, &whole);
    return O8_OK;
}

o8_status o8_options_set(o8_options *options, const char *name, o8_value value) {
    o8_options whole;
    const o8_field *field = NULL;
    O8_TRY(find_option(options, name, &whole, &field));
    if (!o8_store_field(field, &whole, value)) return o8_refuse_value(field, value, "options");
    O8_TRY(o8_check_field(field, &whole, "options"));
    return copy_back(field, options, options->struct_size, &whole);
}

o8_status o8_config_get(const o8_config *config, const char *name, o8_value *value) {
    o8_config whole;
    const o8_field *field = NULL;
    O8_REQUIRE(value);
    O8_TRY(find_setting(config, name, &whole, &field));
    *value = o8_get_field(field, &whole);
    return O8_OK;
}

o8_status o8_config_set(o8_config *config, const char *name, o8_value value) {
    o8_config whole;
    const o8_field *field = NULL;
    O8_TRY(find_setting(config, name, &whole, &field));
    if (!o8_store_field(field, &whole, value)) return o8_refuse_value(field, value, "config");
    if (!o8_is_default_setting(field, &whole)) O8_TRY(o8_check_field(field, &whole, "config"));
    return copy_back(field, config, config->struct_size, &whole);
}
