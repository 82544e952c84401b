/* Structs as JSON objects. */
#ifndef O8_CHECKPOINT_JSON_FIELDS_H
#define O8_CHECKPOINT_JSON_FIELDS_H

#include "src/fields.h"

#include <jansson.h>

o8_status o8_write_field(json_t *object, const o8_field *field, const void *owner);
o8_status o8_write_fields(json_t *object, o8_fields fields, const void *owner);

/* Both take what they read out of the object, so that what is left is unknown. They check types,
 * and leave bounds to the caller. The first leaves a field as it is if the object lacks it. */
o8_status o8_take_field(json_t *object, const o8_field *field, void *owner);
o8_status o8_take_all_fields(json_t *object, o8_fields fields, void *owner);

#endif
