/* Describes a struct's numeric fields in a table, so that one loop can check or save them all. */
#ifndef O8_SRC_FIELDS_H
#define O8_SRC_FIELDS_H

#include <optim8/optim8.h>

#include <float.h>

typedef enum o8_field_storage {
    O8_FIELD_DOUBLE,
    O8_FIELD_FLOAT,
    O8_FIELD_INT64,
    O8_FIELD_UINT64,
    O8_FIELD_INT,
    O8_FIELD_BOOL
} o8_field_storage;

/* When a field counts. Otherwise it must keep its default. */
typedef enum o8_field_use { O8_ALWAYS, O8_IF_RULE_HAS_IT, O8_IF_DYNAMIC_SCALE } o8_field_use;

typedef struct o8_field {
    o8_option about;
    size_t offset, bytes;
    o8_field_storage storage;
    o8_field_use use;
} o8_field;

typedef struct o8_fields {
    const o8_field *begin, *end;
} o8_fields;

/* clang-format off */
/* The further arguments are designated initializers: bounds from below, and any others. An enum is
 * compatible with unsigned. */
#define O8_FIELD(owner, member, ...)                                                               \
    {.about.name = #member,                                                                        \
     .about.type = _Generic(((owner *)0)->member, double: O8_TYPE_REAL, float: O8_TYPE_REAL,       \
                            bool: O8_TYPE_BOOL, unsigned: O8_TYPE_CHOICE,                          \
                            default: O8_TYPE_INTEGER),                                             \
     .offset = offsetof(owner, member), .bytes = sizeof(((owner *)0)->member),                     \
     .storage = _Generic(((owner *)0)->member, double: O8_FIELD_DOUBLE, float: O8_FIELD_FLOAT,     \
                         int64_t: O8_FIELD_INT64, uint64_t: O8_FIELD_UINT64, bool: O8_FIELD_BOOL,  \
                         default: O8_FIELD_INT),                                                   \
     __VA_ARGS__}

#define O8_FIELDS(table) {table, (table) + sizeof(table) / sizeof *(table)}
/* clang-format on */

#define O8_EACH_FIELD(field, fields)                                                               \
    for (const o8_field *(field) = (fields).begin; (field) < (fields).end; (field)++)

#define O8_BOUNDS(low, high, text)                                                                 \
    .about.least = (low), .about.most = (high), .about.bounds = (text)
#define O8_CHOICES(names, last, text) O8_BOUNDS(0, last, text), .about.choices = (names)

#define O8_FLAG O8_BOUNDS(0, 1, "false or true")
#define O8_AMOUNT O8_BOUNDS(0, FLT_MAX, "0 or more, and finite in fp32")
#define O8_POSITIVE O8_BOUNDS(FLT_MIN, FLT_MAX, "more than 0, and finite in fp32")
#define O8_FRACTION O8_BOUNDS(0, 1, "from 0 to 1")
#define O8_PROPER_FRACTION O8_BOUNDS(0, 1 - DBL_EPSILON / 2, "0 or more, and less than 1")
#define O8_ANY_INT64 O8_BOUNDS(0, 0x1p63, "a whole number from 0 to 2^63 - 1")
#define O8_ANY_UINT64 O8_BOUNDS(0, 0x1p64, "a whole number from 0 to 2^64 - 1")
#define O8_COUNTER O8_BOUNDS(0, 0x1p62, "from 0 to 2^62")
#define O8_WIDTHS O8_BOUNDS(0, 32, "0, 8 or 32")
#define O8_CODECS O8_CHOICES(o8_codec_names, O8_CODEC_DYNAMIC, "adaptive or dynamic")
#define O8_DTYPES O8_CHOICES(o8_dtype_names, O8_F64, "f32, bf16, f16 or f64")

extern const char *const o8_codec_names[], *const o8_dtype_names[];

/* NULL if there is none. */
const o8_field *o8_find_field(o8_fields fields, const char *name);

double o8_field_number(const o8_field *field, const void *owner);
o8_value o8_get_field(const o8_field *field, const void *owner);

/* False, and nothing is written, if the field cannot hold just that value. Bounds are not checked.
 */
bool o8_store_field(const o8_field *field, void *owner, o8_value value);

/* `owner_name` starts the field's name in the message. */
o8_status o8_refuse_value(const o8_field *field, o8_value value, const char *owner_name);
o8_status o8_check_field(const o8_field *field, const void *owner, const char *owner_name);
o8_status o8_check_fields(o8_fields fields, const void *owner, const char *owner_name);

#endif
