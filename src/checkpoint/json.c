#include "src/checkpoint/json.h"
#include "src/error.h"
#include "system/system.h"

#include <errno.h>
#include <fenv.h>
#include <stdlib.h>

/* Jansson converts numbers by the thread's rounding mode and locale, and mends only decimal points
 * of one byte. */
static bool run_in_c_conventions(void (*work)(void *context), void *context) {
    int rounding = fegetround();
    fesetround(FE_TONEAREST);
    bool has_run = o8_run_in_c_locale(work, context);
    fesetround(rounding);
    return has_run;
}

typedef struct parsing {
    const char *text;
    size_t length;
    json_t *json;
    json_error_t error;
    bool starved; /* which Jansson reports as bad syntax */
} parsing;

static void run_parser(void *context) {
    parsing *self = context;
    errno = 0;
    self->json = json_loadb(self->text, self->length, JSON_REJECT_DUPLICATES, &self->error);
    self->starved = errno == ENOMEM;
}

static o8_status parse(const char *text, size_t length, json_t **json) {
    parsing self = {.text = text, .length = length};
    if (!run_in_c_conventions(run_parser, &self)) return O8_NO_MEMORY;
    *json = self.json;
    if (*json) return O8_OK;
    return self.starved ? O8_NO_MEMORY : O8_REFUSE("the header is not JSON: %s", self.error.text);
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

typedef struct printing {
    const json_t *json;
    size_t margin, length;
    char *buffer;
    bool printed;
} printing;

/* Measures first: json_dumps() does not notice every failure to grow its buffer. */
static void run_printer(void *context) {
    printing *self = context;
    size_t length = self->length = json_dumpb(self->json, NULL, 0, JSON_COMPACT);
    self->buffer = length ? malloc(length + 2 * self->margin) : NULL;
    self->printed = self->buffer && json_dumpb(self->json, self->buffer + self->margin, length,
                                               JSON_COMPACT) == length;
}

o8_status o8_print_json(const json_t *json, size_t margin, char **text, size_t *length) {
    printing self = {.json = json, .margin = margin};
    if (!run_in_c_conventions(run_printer, &self) || !self.printed) {
        free(self.buffer);
        return O8_NO_MEMORY;
    }
    memset(self.buffer, ' ', margin);
    memset(self.buffer + margin + self.length, ' ', margin);
    *text = self.buffer;
    *length = self.length;
    return O8_OK;
}
