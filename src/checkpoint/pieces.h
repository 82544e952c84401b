/* Jansson's tree takes up to 80 times the memory of its text. So a header is cut into small values,
 * which are parsed one at a time. */
#ifndef O8_CHECKPOINT_PIECES_H
#define O8_CHECKPOINT_PIECES_H

#include "src/checkpoint/json.h"

/* `begin` is NULL where there is none. */
typedef struct o8_text {
    const char *begin, *end;
} o8_text;

/* Gives what lies between the `brackets`, "[]" or "{}", of the value that messages call `name`. */
o8_status o8_open_items(o8_text value, const char *brackets, const char *name, o8_text *items);

/* Cuts the first item off, while there is one. */
o8_text o8_next_item(o8_text *items);

/* The same for the items of an object. The caller owns *key, a string. */
o8_status o8_next_member(o8_text *items, json_t **key, o8_text *value);

/* Finds the values of an object that has each of these keys once, and no other. */
o8_status o8_split_object(o8_text object, const char *name, const char *const *keys, size_t count,
                          o8_text *values);

/* Refuses a long value, unless it is a string. The caller owns *json. */
o8_status o8_parse_piece(o8_text value, json_t **json);

#endif
