/* Replaces a file in one move, so that a crash at any moment leaves the old one or the new one. */
#ifndef O8_CHECKPOINT_REPLACE_H
#define O8_CHECKPOINT_REPLACE_H

#include <optim8/optim8.h>

typedef o8_status (*o8_fill_fn)(void *context, int file);

/* Has `fill` write a new file beside `path`, flushes it to the disk, and renames it. Symbolic links
 * are followed and left in place. */
o8_status o8_replace_file(const char *path, o8_fill_fn fill, void *context);

#endif
