/* JSON text, and structs as JSON objects. Numbers come back exactly, in any locale. */
#ifndef O8_CHECKPOINT_JSON_H
#define O8_CHECKPOINT_JSON_H

#include "src/fields.h"

#include <jansson.h>

/* The caller owns *json. */
o8_status o8_parse_json(const char *text, size_t length, json_t **json);

/* The caller frees *text, which has `margin` spaces before and after its *length bytes. */
o8_status o8_print_json(const json_t *json, size_t margin, char **text, size_t *length);

/* Both take the fields whose `needs` are among `has`. Reading checks types, and leaves ranges to
 * the caller. */
o8_status o8_write_fields(json_t *object, o8_fields fields, unsigned has, const void *owner);
o8_status o8_read_fields(const json_t *object, o8_fields fields, unsigned has, void *owner);

size_t o8_count_fields(o8_fields fields, unsigned has);

#endif
