#ifndef O8_TOOLS_TEXT_H
#define O8_TOOLS_TEXT_H

#include <stdio.h>

/* Sets up printing, and returns main()'s arguments as the library takes paths. */
char **start_text(char **arguments);

/* Prints text from a file, with \xNN for the bytes that the locale cannot print, so that none of it
 * can steer the terminal or start a line. */
void print_text(FILE *to, const char *text);

#endif
