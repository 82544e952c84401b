#include "src/checkpoint/json_fields.h"
#include "src/error.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* Unsigned 64-bit integers are strings, since Jansson's integers are signed. */
static json_t *to_json(const o8_field *field, o8_value value) {
    char digits[24];
    switch (value.type) {
    case O8_TYPE_BOOL: return json_boolean(value.integer);
    case O8_TYPE_CHOICE: return json_string(value.choice);
    case O8_TYPE_REAL: return value.real == INFINITY ? json_string("inf") : json_real(value.real);
    default:
        if (field->storage != O8_FIELD_UINT64) return json_integer((json_int_t)value.integer);
        (void)snprintf(digits, sizeof digits, "%" PRIu64, value.integer);
        return json_string(digits);
    }
}

static bool read_decimal(const char *text, uint64_t *value) {
    if (!text || !*text || text[strspn(text, "0123456789")]) return false;
    errno = 0;
    *value = strtoull(text, NULL, 10);
    return errno == 0;
}

static bool from_json(const json_t *json, const o8_field *field, o8_value *value) {
    const char *text = json_string_value(json);
    *value = (o8_value){.type = field->about.type, .choice = text};
    switch (value->type) {
    case O8_TYPE_BOOL: value->integer = json_is_true(json); return json_is_boolean(json);
    case O8_TYPE_CHOICE: return text;
    case O8_TYPE_REAL:
        value->real = text ? INFINITY : json_number_value(json);
        return text ? strcmp(text, "inf") == 0 : json_is_number(json);
    default:
        if (field->storage == O8_FIELD_UINT64) return read_decimal(text, &value->integer);
        value->integer = (uint64_t)json_integer_value(json);
        return json_is_integer(json);
    }
}

o8_status o8_write_field(json_t *object, const o8_field *field, const void *owner) {
    json_t *json = to_json(field, o8_get_field(field, owner));
    return json_object_set_new(object, field->about.name, json) ? O8_NO_MEMORY : O8_OK;
}

o8_status o8_write_fields(json_t *object, o8_fields fields, const void *owner) {
    O8_EACH_FIELD (field, fields) O8_TRY(o8_write_field(object, field, owner));
    return O8_OK;
}

o8_status o8_take_field(json_t *object, const o8_field *field, void *owner) {
    const json_t *json = json_object_get(object, field->about.name);
    o8_value value;
    if (!json) return O8_OK;
    if (field->about.type == O8_TYPE_INTEGER && json_integer_value(json) < 0)
        return O8_REFUSE("%s is %lld, which is negative", field->about.name,
                         json_integer_value(json));
    if (!from_json(json, field, &value) || !o8_store_field(field, owner, value))
        return O8_REFUSE("%s has a value that it cannot hold", field->about.name);
    json_object_del(object, field->about.name);
    return O8_OK;
}

o8_status o8_take_all_fields(json_t *object, o8_fields fields, void *owner) {
    O8_EACH_FIELD (field, fields) {
        if (!json_object_get(object, field->about.name))
            return O8_REFUSE("%s is missing", field->about.name);
        O8_TRY(o8_take_field(object, field, owner));
    }
    return O8_OK;
}
