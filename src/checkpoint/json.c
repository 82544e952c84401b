#include "src/checkpoint/json.h"
#include "src/error.h"

#include <errno.h>
#include <fenv.h>
#include <locale.h>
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
