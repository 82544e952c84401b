#ifndef O8_TOOLS_INSPECT_H
#define O8_TOOLS_INSPECT_H

/* Returns the exit status. */
int inspect(const char *path);

#endif
