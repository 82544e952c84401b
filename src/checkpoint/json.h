/* JSON text. Numbers come back exactly, in any locale. */
#ifndef O8_CHECKPOINT_JSON_H
#define O8_CHECKPOINT_JSON_H

#include <optim8/optim8.h>

#include <jansson.h>

/* The caller owns *json. */
o8_status o8_parse_json(const char *text, size_t length, json_t **json);

/* The caller frees *text, which has `margin` spaces before and after its *length bytes. */
o8_status o8_print_json(const json_t *json, size_t margin, char **text, size_t *length);

#endif
