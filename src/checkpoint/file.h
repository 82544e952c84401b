/* Reading a file, and replacing one. file_linux.c and file_windows.c each have all of it. A file is
 * a descriptor or a handle, and is never negative. An error is the system's own number. */
#ifndef O8_CHECKPOINT_FILE_H
#define O8_CHECKPOINT_FILE_H

#include <inttypes.h>
#include <optim8/optim8.h>

/* Refuses all but a regular file. `file` is negative or has to be closed, whatever the status. */
o8_status o8_open_file(const char *path, int *file, uint64_t *bytes);
void o8_close_file(int file);

/* Returns 0 or an error, and leaves no message, for the threads of a loop. */
int o8_move_bytes(int file, void *data, size_t bytes, uint64_t offset, bool writes);

/* O8_IO_ERROR, with the message "cannot <action>: <what the error means>". */
void o8_set_io_error(const char *action, int error);
#define O8_IO_FAILURE(action, error) (o8_set_io_error(action, error), O8_IO_ERROR)

static inline o8_status o8_read_at(int file, void *data, size_t bytes, uint64_t offset) {
    int error = o8_move_bytes(file, data, bytes, offset, false);
    return error ? O8_IO_FAILURE("read it", error) : O8_OK;
}

static inline o8_status o8_write_at(int file, const void *data, size_t bytes, uint64_t offset) {
    int error = o8_move_bytes(file, (void *)data, bytes, offset, true);
    return error ? O8_IO_FAILURE("write it", error) : O8_OK;
}

typedef o8_status (*o8_fill_fn)(void *context, int file);

/* Has `fill` write a draft beside `path`, flushes it to the disk, and renames it, so that a crash
 * at any moment leaves the old file or the new one. Symbolic links are followed and left in place.
 */
o8_status o8_replace_file(const char *path, o8_fill_fn fill, void *context);

/* Takes a hash of the target's name. So the next save finds what a killed one has left, and a lock
 * on the draft tells that from a save in progress. */
#define O8_DRAFT_NAME ".optim8-%016" PRIx64 ".partial"

#endif
