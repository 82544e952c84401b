#include "src/fields.h"
#include "src/error.h"

#include <float.h>

const o8_range o8_flag = {0, 1, "false or true"};
const o8_range o8_amount = {0, FLT_MAX, "0 or more, and finite in fp32"};
const o8_range o8_positive = {FLT_MIN, FLT_MAX, "more than 0, and finite in fp32"};
const o8_range o8_fraction = {0, 1, "from 0 to 1"};
const o8_range o8_proper_fraction = {0, 1 - DBL_EPSILON / 2, "0 or more, and less than 1"};

double o8_field_value(const o8_field *field, const void *owner) {
    const void *address = (const char *)owner + field->offset;
    switch (field->type) {
    case O8_FIELD_DOUBLE: return *(const double *)address;
    case O8_FIELD_INT64: return (double)*(const int64_t *)address;
    case O8_FIELD_INT: return *(const int *)address;
    default: return *(const unsigned char *)address;
    }
}

o8_status o8_check_field(const o8_field *field, const void *owner, const char *owner_name) {
    double value = o8_field_value(field, owner);
    if (value >= field->range->least && value <= field->range->most) return O8_OK;
    return O8_REFUSE("%s.%s is %g, and must be %s", owner_name, field->name, value,
                     field->range->text);
}
