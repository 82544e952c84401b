#include "fail.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void fail(const char *format, ...) {
    fputs("o8_bench: ", stderr);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    exit(EXIT_FAILURE);
}

void require_ok(o8_status status) {
    if (status != O8_OK) fail("%s", o8_last_error());
}

void *allocate_zeroed(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory) fail("out of memory for %zu items of %zu bytes", count, size);
    return memory;
}
