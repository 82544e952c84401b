/* Whole reads and writes of a file. */
#ifndef O8_CHECKPOINT_FILE_H
#define O8_CHECKPOINT_FILE_H

#include <optim8/optim8.h>
#include <sys/stat.h>

/* Returns 0 or an errno value, and leaves no message, for the threads of a loop. */
int o8_move_bytes(int file, void *data, size_t bytes, uint64_t offset, bool writes);

/* O8_IO_ERROR, with the message "cannot <action>: <what the errno value means>". */
void o8_set_io_error(const char *action, int error);
#define O8_IO_FAILURE(action, error) (o8_set_io_error(action, error), O8_IO_ERROR)

o8_status o8_read_at(int file, void *data, size_t bytes, uint64_t offset);
o8_status o8_write_at(int file, const void *data, size_t bytes, uint64_t offset);

o8_status o8_check_regular(const struct stat *about);

#endif
