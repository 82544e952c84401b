#include "src/checkpoint/json.h"
#include "src/error.h"

#include <errno.h>
#include <fenv.h>
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* Jansson converts numbers by the thread's rounding mode and locale, and mends only decimal points
 * of one byte. */
typedef struct conventions {
    locale_t locale;
    int rounding;
} conventions;

static bool enter_c_conventions(conventions *previous) {
    locale_t c = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!c) return false;
    *previous = (conventions){uselocale(c), fegetround()};
    fesetround(FE_TONEAREST);
    return true;
}

static void restore(conventions previous) {
    fesetround(previous.rounding);
    freelocale(uselocale(previous.locale));
}

static o8_status parse(const char *text, size_t length, json_t **json) {
    conventions previous;
    if (!enter_c_conventions(&previous)) return O8_NO_MEMORY;
    json_error_t error;
    errno = 0;
    *json = json_loadb(text, length, JSON_REJECT_DUPLICATES, &error);
    bool starved = errno == ENOMEM; /* which Jansson reports as bad syntax */
    restore(previous);
    if (*json) return O8_OK;
    return starved ? O8_NO_MEMORY : O8_REFUSE("the header is not JSON: %s", error.text);
}

/* When Jansson cannot grow its token buffer it drops a character and goes on, and without a closing
 * quote it overruns that buffer. So the text is parsed as ["filler",text], just after making sure
 * of the memory. Only the filler makes the buffer grow, and a loss there shows in its length. That
 * is odd, since growth is at powers of two and must not fall on the quote. */
o8_status o8_parse_json(const char *text, size_t length, json_t **json) {
    size_t filler = length | 1, total = filler + length + strlen("[\"\",]");
    char *wrapped = malloc(total);
    void *volatile room = malloc(4 * filler);
    bool has_room = wrapped && room;
    free(room);
    json_t *pair = NULL;
    o8_status status = O8_OK;
    if (has_room) {
        memset(mempcpy(wrapped, "[\"", 2), ' ', filler);
        *(char *)mempcpy(mempcpy(wrapped + 2 + filler, "\",", 2), text, length) = ']';
        status = parse(wrapped, total, &pair);
    }
    free(wrapped);
    if (status != O8_OK) return status;
    if (json_string_length(json_array_get(pair, 0)) != filler)
        status = O8_NO_MEMORY;
    else if (json_array_size(pair) != 2)
        status = O8_REFUSE("the header is not JSON: it goes on after its end");
    else
        *json = json_incref(json_array_get(pair, 1));
    json_decref(pair);
    return status;
}

/* Measures first: json_dumps() does not notice every failure to grow its buffer. */
o8_status o8_print_json(const json_t *json, size_t margin, char **text, size_t *length) {
    conventions previous;
    if (!enter_c_conventions(&previous)) return O8_NO_MEMORY;
    *length = json_dumpb(json, NULL, 0, JSON_COMPACT);
    char *buffer = *length ? malloc(*length + 2 * margin) : NULL;
    bool printed = buffer && json_dumpb(json, buffer + margin, *length, JSON_COMPACT) == *length;
    restore(previous);
    if (!printed) {
        free(buffer);
        return O8_NO_MEMORY;
    }
    memset(buffer, ' ', margin);
    memset(buffer + margin + *length, ' ', margin);
    *text = buffer;
    return O8_OK;
}

/* Unsigned 64-bit integers are strings, since Jansson's integers are signed. */
static json_t *value_of(const o8_field *field, const void *owner) {
    const void *address = (const char *)owner + field->offset;
    double number = o8_field_value(field, owner);
    char digits[24];
    switch (field->type) {
    case O8_FIELD_BOOL: return json_boolean(number != 0);
    case O8_FIELD_INT:
        return field->range->names ? json_string(field->range->names[(int)number])
                                   : json_integer((json_int_t)number);
    case O8_FIELD_INT64: return json_integer(*(const int64_t *)address);
    case O8_FIELD_UINT64:
        (void)snprintf(digits, sizeof digits, "%" PRIu64, *(const uint64_t *)address);
        return json_string(digits);
    default: return number == INFINITY ? json_string("inf") : json_real(number);
    }
}

static bool read_decimal(const json_t *json, uint64_t *value) {
    const char *text = json_string_value(json);
    if (!text || !*text || text[strspn(text, "0123456789")]) return false;
    errno = 0;
    *value = strtoull(text, NULL, 10);
    return errno == 0;
}

static bool is_text(const json_t *json, const char *text) {
    return json_is_string(json) && strcmp(json_string_value(json), text) == 0;
}

static bool read_int(const json_t *json, const o8_range *range, int *value) {
    if (range->names) {
        for (*value = 0; *value <= range->most; ++*value)
            if (is_text(json, range->names[*value])) return true;
        return false;
    }
    *value = (int)json_integer_value(json);
    return json_is_integer(json) && *value == json_integer_value(json);
}

static bool read_value(const json_t *json, const o8_field *field, void *address) {
    double number = is_text(json, "inf") ? INFINITY : json_number_value(json);
    switch (field->type) {
    case O8_FIELD_BOOL: *(bool *)address = json_is_true(json); return json_is_boolean(json);
    case O8_FIELD_INT: return read_int(json, field->range, address);
    case O8_FIELD_INT64:
        *(int64_t *)address = json_integer_value(json);
        return json_is_integer(json);
    case O8_FIELD_UINT64: return read_decimal(json, address);
    case O8_FIELD_FLOAT:
        *(float *)address = (float)number;
        return json_is_number(json) && *(float *)address == number;
    default: *(double *)address = number; return json_is_number(json) || number == INFINITY;
    }
}

#define EACH_FIELD(field, fields, has)                                                             \
    for (const o8_field *(field) = (fields).begin; (field) < (fields).end; (field)++)              \
        if (!((field)->needs & ~(has)))

o8_status o8_write_fields(json_t *object, o8_fields fields, unsigned has, const void *owner) {
    EACH_FIELD(field, fields, has) {
        if (json_object_set_new(object, field->name, value_of(field, owner))) return O8_NO_MEMORY;
    }
    return O8_OK;
}

o8_status o8_read_fields(const json_t *object, o8_fields fields, unsigned has, void *owner) {
    EACH_FIELD(field, fields, has) {
        const json_t *json = json_object_get(object, field->name);
        if (!json) return O8_REFUSE("%s is missing", field->name);
        if (!read_value(json, field, (char *)owner + field->offset))
            return O8_REFUSE("%s has a value that it cannot hold", field->name);
    }
    return O8_OK;
}

size_t o8_count_fields(o8_fields fields, unsigned has) {
    size_t count = 0;
    EACH_FIELD(field, fields, has) { count++; }
    return count;
}
