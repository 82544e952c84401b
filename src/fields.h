/* Describes a struct's numeric fields in a table, so that one loop can check or save them all. */
#ifndef O8_SRC_FIELDS_H
#define O8_SRC_FIELDS_H

#include <optim8/optim8.h>

typedef enum o8_field_type {
    O8_FIELD_DOUBLE,
    O8_FIELD_FLOAT,
    O8_FIELD_INT64,
    O8_FIELD_UINT64,
    O8_FIELD_INT,
    O8_FIELD_BOOL
} o8_field_type;

typedef struct o8_range {
    double least, most;
    const char *text;         /* completes "it must be ..." */
    const char *const *names; /* of an enum's values; otherwise NULL */
} o8_range;

typedef struct o8_field {
    const char *name;
    size_t offset;
    const o8_range *range;
    o8_field_type type;
    unsigned needs; /* the O8_HAS_ flag of the rules that have it; 0 if all do */
} o8_field;

/* clang-format off */
#define O8_FIELD(owner, member, bounds, flags)                                                     \
    {.name = #member, .offset = offsetof(owner, member), .range = &(bounds), .needs = (flags),     \
     .type = _Generic(((owner *)0)->member, double: O8_FIELD_DOUBLE, float: O8_FIELD_FLOAT,        \
                      int64_t: O8_FIELD_INT64, uint64_t: O8_FIELD_UINT64, bool: O8_FIELD_BOOL,     \
                      default: O8_FIELD_INT)}

#define O8_FIELDS(table) {table, (table) + sizeof(table) / sizeof *(table)}
/* clang-format on */

typedef struct o8_fields {
    const o8_field *begin, *end;
} o8_fields;

extern const o8_range o8_flag, o8_amount, o8_positive, o8_fraction, o8_proper_fraction;
extern const o8_range o8_any, o8_counts, o8_widths, o8_codecs, o8_dtypes;

double o8_field_value(const o8_field *field, const void *owner);

/* `owner_name` starts the field's name in the message. */
o8_status o8_check_field(const o8_field *field, const void *owner, const char *owner_name);
o8_status o8_check_fields(o8_fields fields, const void *owner, const char *owner_name);

#endif
