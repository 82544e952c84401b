#include "src/checkpoint/file.h"
#include "src/error.h"

#include <errno.h>
#include <unistd.h>

int o8_move_bytes(int file, void *data, size_t bytes, uint64_t offset, bool writes) {
    for (size_t done = 0; done < bytes;) {
        char *next = (char *)data + done;
        off_t place = (off_t)(offset + done);
        ssize_t moved = writes ? pwrite(file, next, bytes - done, place)
                               : pread(file, next, bytes - done, place);
        if (moved == 0) return ENODATA;
        if (moved < 0 && errno != EINTR) return errno;
        if (moved > 0) done += (size_t)moved;
    }
    return 0;
}

void o8_set_io_error(const char *action, int error) {
    errno = error;
    o8_set_error("cannot %s: %m", action);
}

o8_status o8_read_at(int file, void *data, size_t bytes, uint64_t offset) {
    int error = o8_move_bytes(file, data, bytes, offset, false);
    return error ? O8_IO_FAILURE("read it", error) : O8_OK;
}

o8_status o8_write_at(int file, const void *data, size_t bytes, uint64_t offset) {
    int error = o8_move_bytes(file, (void *)data, bytes, offset, true);
    return error ? O8_IO_FAILURE("write it", error) : O8_OK;
}

o8_status o8_check_regular(const struct stat *about) {
    if (S_ISREG(about->st_mode)) return O8_OK;
    return O8_FAIL(O8_IO_ERROR, "it is %s",
                   S_ISDIR(about->st_mode) ? "a directory" : "not a regular file");
}
