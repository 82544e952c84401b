#include "text.h"

#include <locale.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

#ifdef _WIN32
#include <windows.h>

#include <shellapi.h>

/* main() gets the arguments in a legacy code page, which loses letters. */
char **start_text(char **arguments) {
    int count = 0;
    wchar_t **wide = CommandLineToArgvW(GetCommandLineW(), &count);
    for (int i = 0; wide && i < count && arguments[i]; i++) {
        int size = WideCharToMultiByte(CP_UTF8, 0, wide[i], -1, NULL, 0, NULL, NULL);
        char *text = malloc((size_t)size);
        if (text && WideCharToMultiByte(CP_UTF8, 0, wide[i], -1, text, size, NULL, NULL))
            arguments[i] = text;
        else
            free(text);
    }
    LocalFree(wide);
    return arguments;
}

/* msvcrt.dll has no UTF-8 locale, and the console's code page is not ours to change. */
static size_t decode(wchar_t *c, const char *text, size_t left) {
    *c = (unsigned char)*text;
    if (*c < 0x80) return 1;
    for (int length = 2; length <= 3 && length <= (int)left && GetConsoleOutputCP() == CP_UTF8;
         length++)
        if (MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, text, length, c, 1)) return length;
    return (size_t)-1;
}
#else
char **start_text(char **arguments) {
    setlocale(LC_CTYPE, "");
    return arguments;
}

static size_t decode(wchar_t *c, const char *text, size_t left) {
    return mbrtowc(c, text, left, &(mbstate_t){0});
}
#endif

/* They count as printable, but reverse the text that follows. */
static bool sets_direction(wchar_t c) {
    return (c >= 0x202a && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069);
}

void print_text(FILE *to, const char *text) {
    for (const char *end = text + strlen(text); text < end;) {
        wchar_t c = 0;
        size_t left = (size_t)(end - text), length = decode(&c, text, left);
        if (length <= left && iswprint((wint_t)c) && !sets_direction(c) && c != L'\\') {
            fwrite(text, 1, length, to);
            text += length;
        } else {
            fprintf(to, "\\x%02x", (unsigned char)*text++);
        }
    }
}
