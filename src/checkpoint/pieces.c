#include "src/checkpoint/pieces.h"
#include "src/error.h"

/* About ten times a tensor whose name is all escapes. */
enum { LONGEST_VALUE = 1 << 16 };

static o8_text trimmed(o8_text text) {
    static const char spaces[] = {' ', '\t', '\n', '\r'};
    while (text.begin < text.end && memchr(spaces, *text.begin, sizeof spaces)) text.begin++;
    while (text.begin < text.end && memchr(spaces, text.end[-1], sizeof spaces)) text.end--;
    return text;
}

/* Gives what precedes the first `separator` outside all strings and brackets, and leaves what
 * follows it. Whether the pieces are JSON shows when they are parsed. */
static o8_text cut_at(char separator, o8_text *text) {
    o8_text piece = *text;
    bool in_string = false, escaped = false;
    long depth = 0;
    for (const char *c = text->begin; c < text->end; c++) {
        if (in_string) {
            in_string = escaped || *c != '"';
            escaped = !escaped && *c == '\\';
        } else if (*c == separator && depth == 0) {
            text->begin = c + 1;
            return (o8_text){piece.begin, c};
        } else {
            in_string = *c == '"';
            depth += (*c == '[' || *c == '{') - (*c == ']' || *c == '}');
        }
    }
    *text = (o8_text){NULL, NULL};
    return piece;
}

o8_status o8_open_items(o8_text value, const char *brackets, const char *name, o8_text *items) {
    value = trimmed(value);
    if (value.end - value.begin < 2 || *value.begin != brackets[0] || value.end[-1] != brackets[1])
        return O8_REFUSE("the header is not JSON, or %s is not within %s", name, brackets);
    *items = trimmed((o8_text){value.begin + 1, value.end - 1});
    if (items->begin == items->end) *items = (o8_text){NULL, NULL};
    return O8_OK;
}

o8_text o8_next_item(o8_text *items) { return cut_at(',', items); }

o8_status o8_next_member(o8_text *items, json_t **key, o8_text *value) {
    *value = o8_next_item(items);
    o8_text name = trimmed(cut_at(':', value));
    if (!value->begin || *name.begin != '"')
        return O8_REFUSE("the header is not JSON: an object has an item without a key");
    return o8_parse_piece(name, key);
}

static o8_status place_member(const char *key, o8_text value, const char *const *keys, size_t count,
                              o8_text *values) {
    size_t i = 0;
    while (i < count && strcmp(key, keys[i]) != 0) i++;
    if (i == count) return O8_REFUSE("unknown field \"%.64s\"", key);
    if (values[i].begin) return O8_REFUSE("duplicate field \"%s\"", key);
    values[i] = value;
    return O8_OK;
}

o8_status o8_split_object(o8_text object, const char *name, const char *const *keys, size_t count,
                          o8_text *values) {
    o8_text items, value;
    O8_TRY(o8_open_items(object, "{}", name, &items));
    for (size_t i = 0; i < count; i++) values[i] = (o8_text){NULL, NULL};
    while (items.begin) {
        json_t *key = NULL;
        o8_status status = o8_next_member(&items, &key, &value);
        if (status == O8_OK)
            status = place_member(json_string_value(key), value, keys, count, values);
        json_decref(key);
        if (status != O8_OK) o8_prefix_error("%s", name);
        O8_TRY(status);
    }
    for (size_t i = 0; i < count; i++)
        if (!values[i].begin) return O8_REFUSE("%s has no %s", name, keys[i]);
    return O8_OK;
}

o8_status o8_parse_piece(o8_text value, json_t **json) {
    value = trimmed(value);
    size_t length = (size_t)(value.end - value.begin);
    if (length > LONGEST_VALUE && *value.begin != '"')
        return O8_REFUSE("the header has a value of %zu bytes, over the limit of %d", length,
                         LONGEST_VALUE);
    return o8_parse_json(value.begin, length, json);
}
