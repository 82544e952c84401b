#include "src/fields.h"
#include "src/error.h"

#include <float.h>

const o8_range o8_flag = {0, 1, "false or true", NULL};
const o8_range o8_amount = {0, FLT_MAX, "0 or more, and finite in fp32", NULL};
const o8_range o8_positive = {FLT_MIN, FLT_MAX, "more than 0, and finite in fp32", NULL};
const o8_range o8_fraction = {0, 1, "from 0 to 1", NULL};
const o8_range o8_proper_fraction = {0, 1 - DBL_EPSILON / 2, "0 or more, and less than 1", NULL};
const o8_range o8_any = {-0x1p63, 0x1p64, "any number", NULL};
const o8_range o8_counts = {0, 0x1p62, "from 0 to 2^62", NULL};
const o8_range o8_widths = {0, 32, "0, 8 or 32", NULL};

static const char *const codec_names[] = {"adaptive", "dynamic"};
static const char *const dtype_names[] = {"f32", "bf16", "f16", "f64"};
const o8_range o8_codecs = {0, O8_CODEC_DYNAMIC, "an o8_codec", codec_names};
const o8_range o8_dtypes = {0, O8_F64, "an o8_dtype", dtype_names};

const char *o8_codec_name(o8_codec codec) {
    return (unsigned)codec <= O8_CODEC_DYNAMIC ? codec_names[codec] : NULL;
}

const char *o8_dtype_name(o8_dtype dtype) {
    return (unsigned)dtype <= O8_F64 ? dtype_names[dtype] : NULL;
}

double o8_field_value(const o8_field *field, const void *owner) {
    const void *address = (const char *)owner + field->offset;
    switch (field->type) {
    case O8_FIELD_DOUBLE: return *(const double *)address;
    case O8_FIELD_FLOAT: return *(const float *)address;
    case O8_FIELD_INT64: return (double)*(const int64_t *)address;
    case O8_FIELD_UINT64: return (double)*(const uint64_t *)address;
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

o8_status o8_check_fields(o8_fields fields, const void *owner, const char *owner_name) {
    for (const o8_field *field = fields.begin; field < fields.end; field++)
        O8_TRY(o8_check_field(field, owner, owner_name));
    return O8_OK;
}
