#include "src/error.h"

#include <stdarg.h>
#include <stdio.h>

enum { MESSAGE_BYTES = 1024 };
static _Thread_local char message[MESSAGE_BYTES];

const char *o8_version(void) { return O8_VERSION_STRING; }

const char *o8_last_error(void) { return message; }

void o8_set_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
}

void o8_prefix_error(const char *format, ...) {
    char prefix[MESSAGE_BYTES];
    char rest[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(prefix, sizeof prefix, format, arguments);
    va_end(arguments);
    memcpy(rest, message, sizeof rest);
    o8_set_error("%s: %s", prefix, rest);
}
