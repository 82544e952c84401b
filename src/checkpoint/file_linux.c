#include "src/checkpoint/checkpoint.h"
#include "src/checkpoint/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

void o8_set_io_error(const char *action, int error) {
    errno = error;
    o8_set_error("cannot %s: %m", action);
}

static o8_status check_regular(const struct stat *about) {
    if (S_ISREG(about->st_mode)) return O8_OK;
    return O8_FAIL(O8_IO_ERROR, "it is %s",
                   S_ISDIR(about->st_mode) ? "a directory" : "not a regular file");
}

o8_status o8_open_file(const char *path, int *file, uint64_t *bytes) {
    struct stat about;
    /* Without O_NONBLOCK, opening a pipe would wait for a writer. */
    *file = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (*file < 0 || fstat(*file, &about)) return O8_IO_FAILURE("open it", errno);
    (void)posix_fadvise(*file, 0, 0, POSIX_FADV_SEQUENTIAL);
    *bytes = (uint64_t)about.st_size;
    return check_regular(&about);
}

void o8_close_file(int file) { close(file); }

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

enum {
    MOST_LINKS = 40,   /* as in Linux */
    MOST_TURNS = 10000 /* ends the wait on a file system whose inode numbers are not steady */
};

typedef struct draft {
    int folder, file;
    char name[40];
} draft;

/* Unlike realpath(), this follows a link whose target does not exist yet. */
static o8_status follow_links(const char *path, char target[PATH_MAX]) {
    char link[PATH_MAX];
    (void)snprintf(target, PATH_MAX, "%s", path);
    for (int links = 0; links <= MOST_LINKS; links++) {
        ssize_t length = readlink(target, link, sizeof link);
        if (length < 0) return *target ? O8_OK : O8_IO_FAILURE("create it", ENOENT);
        char *name = link[0] == '/' ? target : basename(target);
        if (name - target + length >= PATH_MAX) return O8_IO_FAILURE("create it", ENAMETOOLONG);
        *(char *)mempcpy(name, link, (size_t)length) = '\0';
    }
    return O8_IO_FAILURE("create it", ELOOP);
}

/* Goes on where the file system has no locks. Of two saves at once, one may then fail. */
static int locked(int file) {
    while (file >= 0 && flock(file, LOCK_EX) && errno == EINTR) continue;
    return file;
}

static bool has_name(const draft *self) {
    struct stat held, named;
    return !fstat(self->file, &held) &&
           !fstatat(self->folder, self->name, &named, AT_SYMLINK_NOFOLLOW) &&
           held.st_dev == named.st_dev && held.st_ino == named.st_ino;
}

/* Unlocks explicitly, since a process forked meanwhile shares the lock. */
static int discard(draft *self) {
    int error = has_name(self) && unlinkat(self->folder, self->name, 0) ? errno : 0;
    flock(self->file, LOCK_UN);
    close(self->file);
    self->file = -1;
    return error;
}

/* Waits for the save that holds the name, or removes what a killed one left there. */
static o8_status vacate_name(const draft *self) {
    draft other = *self;
    other.file = locked(
        openat(self->folder, self->name, O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
    int error = other.file < 0 ? errno : discard(&other);
    if (error == 0 || error == ENOENT) return O8_OK;
    o8_set_io_error("remove it", error);
    o8_prefix_error("%s is in the way", self->name);
    return O8_IO_ERROR;
}

/* Gives the name to the open file, or else to a new one. Returns 0 or an error. */
static int try_name(draft *self, mode_t mode) {
    if (self->file >= 0) {
        char unnamed[32];
        (void)snprintf(unnamed, sizeof unnamed, "/proc/self/fd/%d", self->file);
        return linkat(AT_FDCWD, unnamed, self->folder, self->name, AT_SYMLINK_FOLLOW) ? errno : 0;
    }
    self->file =
        locked(openat(self->folder, self->name, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode));
    if (self->file < 0) return errno;
    if (has_name(self)) return 0;
    discard(self); /* until it was locked, another save could take it for a leftover */
    return EEXIST;
}

static o8_status take_name(draft *self, mode_t mode) {
    int error = try_name(self, mode);
    for (int turn = 0; error == EEXIST && turn < MOST_TURNS; turn++) {
        O8_TRY(vacate_name(self));
        error = try_name(self, mode);
    }
    return error ? O8_IO_FAILURE("create a file in its directory", error) : O8_OK;
}

/* As far as this user and file system allow. Another group must not inherit the rights. */
static void copy_rights(int file, const struct stat *old) {
    mode_t mode = old->st_mode & ACCESSPERMS;
    if (fchown(file, old->st_uid, old->st_gid) && fchown(file, (uid_t)-1, old->st_gid))
        mode &= ~S_IRWXG | (mode & S_IRWXO) << 3;
    fchmod(file, mode);
}

/* Where it can, the draft has no name until it is whole, so that a killed process leaves nothing.
 */
static o8_status write_and_rename(draft *self, const char *name, const struct stat *old,
                                  o8_fill_fn fill, void *context) {
    mode_t mode = old ? S_IRUSR | S_IWUSR : DEFFILEMODE;
    if (!access("/proc/self/fd", F_OK))
        self->file = locked(openat(self->folder, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, mode));
    bool is_unnamed = self->file >= 0;
    if (!is_unnamed) O8_TRY(take_name(self, mode));
    if (old) copy_rights(self->file, old);
    O8_TRY(fill(context, self->file));
    if (fsync(self->file)) return O8_IO_FAILURE("write it", errno);
    if (is_unnamed) O8_TRY(take_name(self, mode));
    if (!has_name(self))
        return O8_FAIL(O8_IO_ERROR, "another process removed the file while it was written");
    if (renameat(self->folder, self->name, self->folder, name))
        return O8_IO_FAILURE("replace it", errno);
    /* EINVAL: this file system has nothing to flush for a directory. */
    if (fsync(self->folder) && errno != EINVAL)
        return O8_IO_FAILURE("flush its directory after replacing it", errno);
    return O8_OK;
}

o8_status o8_replace_file(const char *path, o8_fill_fn fill, void *context) {
    /* By the whole path first, since the kernel has rules on whose links may be followed. */
    struct stat old;
    bool exists = stat(path, &old) == 0;
    if (!exists && errno != ENOENT) return O8_IO_FAILURE("create it", errno);
    if (exists) O8_TRY(check_regular(&old));
    if (exists && faccessat(AT_FDCWD, path, W_OK, AT_EACCESS))
        return O8_IO_FAILURE("replace it", errno);

    char target[PATH_MAX], folder[PATH_MAX + 1];
    O8_TRY(follow_links(path, target));
    const char *name = basename(target);
    (void)snprintf(folder, sizeof folder, "%.*s.", (int)(name - target), target);
    draft self = {.folder = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC), .file = -1};
    if (self.folder < 0) return O8_IO_FAILURE("open its directory", errno);
    (void)snprintf(self.name, sizeof self.name, O8_DRAFT_NAME, o8_checksum(name, strlen(name), 0));

    o8_status status = write_and_rename(&self, name, exists ? &old : NULL, fill, context);
    if (self.file >= 0) discard(&self);
    close(self.folder);
    return status;
}
