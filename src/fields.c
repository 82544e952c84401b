#include "src/fields.h"
#include "src/error.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>

const char *const o8_codec_names[] = {"adaptive", "dynamic"};
const char *const o8_dtype_names[] = {"f32", "bf16", "f16", "f64"};

const char *o8_codec_name(o8_codec codec) {
    return (unsigned)codec <= O8_CODEC_DYNAMIC ? o8_codec_names[codec] : NULL;
}

const char *o8_dtype_name(o8_dtype dtype) {
    return (unsigned)dtype <= O8_F64 ? o8_dtype_names[dtype] : NULL;
}

const o8_field *o8_find_field(o8_fields fields, const char *name) {
    O8_EACH_FIELD (field, fields)
        if (name && strcmp(field->about.name, name) == 0) return field;
    return NULL;
}

double o8_field_number(const o8_field *field, const void *owner) {
    const void *address = (const char *)owner + field->offset;
    switch (field->storage) {
    case O8_FIELD_DOUBLE: return *(const double *)address;
    case O8_FIELD_FLOAT: return *(const float *)address;
    case O8_FIELD_INT64: return (double)*(const int64_t *)address;
    case O8_FIELD_UINT64: return (double)*(const uint64_t *)address;
    case O8_FIELD_INT: return *(const int *)address;
    default: return *(const unsigned char *)address;
    }
}

static bool is_whole(double number) {
    return number >= 0 && number < 0x1p64 && number == floor(number);
}

o8_value o8_get_field(const o8_field *field, const void *owner) {
    o8_value value = {.type = field->about.type, .real = o8_field_number(field, owner)};
    if (is_whole(value.real)) value.integer = (uint64_t)value.real;
    if (field->storage == O8_FIELD_INT64 || field->storage == O8_FIELD_UINT64)
        memcpy(&value.integer, (const char *)owner + field->offset, sizeof value.integer);
    if (field->about.choices && value.real >= 0 && value.real <= field->about.most)
        value.choice = field->about.choices[value.integer];
    return value;
}

static bool to_integer(const o8_option *about, o8_value value, uint64_t *integer) {
    switch (value.type) {
    case O8_TYPE_BOOL:
    case O8_TYPE_INTEGER: *integer = value.integer; return true;
    case O8_TYPE_REAL:
        if (is_whole(value.real)) *integer = (uint64_t)value.real;
        return is_whole(value.real);
    case O8_TYPE_CHOICE:
        for (*integer = 0; about->choices && value.choice && *integer <= about->most; ++*integer)
            if (strcmp(value.choice, about->choices[*integer]) == 0) return true;
        return false;
    default: return false;
    }
}

static bool store_real(const o8_field *field, void *address, double real) {
    if (field->storage == O8_FIELD_DOUBLE) {
        *(double *)address = real;
        return true;
    }
    if (!(fabs(real) <= FLT_MAX) || (float)real != real) return false;
    *(float *)address = (float)real;
    return true;
}

bool o8_store_field(const o8_field *field, void *owner, o8_value value) {
    static const uint64_t most[] = {[O8_FIELD_INT64] = INT64_MAX,
                                    [O8_FIELD_UINT64] = UINT64_MAX,
                                    [O8_FIELD_INT] = INT_MAX,
                                    [O8_FIELD_BOOL] = 1};
    void *address = (char *)owner + field->offset;
    bool is_real = field->about.type == O8_TYPE_REAL;
    if (is_real && value.type == O8_TYPE_REAL) return store_real(field, address, value.real);
    uint64_t integer = 0;
    if (!to_integer(&field->about, value, &integer)) return false;
    if (is_real) return store_real(field, address, (double)integer);
    if (integer > most[field->storage]) return false;
    if (field->storage == O8_FIELD_BOOL)
        *(bool *)address = integer;
    else if (field->storage == O8_FIELD_INT)
        *(int *)address = (int)integer;
    else
        *(uint64_t *)address = integer;
    return true;
}

o8_status o8_refuse_value(const o8_field *field, o8_value value, const char *owner_name) {
    const o8_option *about = &field->about;
#define REFUSE(format, shown)                                                                      \
    O8_REFUSE("%s.%s is " format ", and must be %s", owner_name, about->name, shown, about->bounds)
    if (value.type == O8_TYPE_REAL) return REFUSE("%g", value.real);
    if (value.type == O8_TYPE_CHOICE) return REFUSE("\"%.64s\"", value.choice ? value.choice : "");
    return REFUSE("%" PRIu64, value.integer);
}

o8_status o8_check_field(const o8_field *field, const void *owner, const char *owner_name) {
    double number = o8_field_number(field, owner);
    if (number >= field->about.least && number <= field->about.most) return O8_OK;
    return o8_refuse_value(field, o8_real_value(number), owner_name);
}

o8_status o8_check_fields(o8_fields fields, const void *owner, const char *owner_name) {
    O8_EACH_FIELD (field, fields) O8_TRY(o8_check_field(field, owner, owner_name));
    return O8_OK;
}
