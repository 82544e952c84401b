#include "text.h"

#include <stdbool.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

/* They count as printable, but reverse the text that follows. */
static bool sets_direction(wchar_t c) {
    return (c >= 0x202a && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069);
}

void print_text(FILE *to, const char *text) {
    for (const char *end = text + strlen(text); text < end;) {
        mbstate_t state = {0};
        wchar_t c = 0;
        size_t left = (size_t)(end - text), length = mbrtowc(&c, text, left, &state);
        if (length <= left && iswprint((wint_t)c) && !sets_direction(c) && c != L'\\') {
            fwrite(text, 1, length, to);
            text += length;
        } else {
            fprintf(to, "\\x%02x", (unsigned char)*text++);
        }
    }
}
