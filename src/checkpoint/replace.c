/* The new file, the draft, has no name while it is written, so a killed process leaves nothing. It
 * needs one just before the rename, and from the start on file systems without O_TMPFILE. That name
 * follows from the target's, so the next save finds a leftover, and the draft's lock tells a
 * leftover from a save in progress. */
#include "src/checkpoint/replace.h"
#include "src/checkpoint/checkpoint.h"
#include "src/checkpoint/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <sys/file.h>
#include <unistd.h>

enum {
    MOST_LINKS = 40,   /* as in Linux */
    MOST_TURNS = 10000 /* ends the wait on a file system whose inode numbers are not steady */
};

typedef struct replacement {
    int folder;
    char name[PATH_MAX];
    bool exists;
    struct stat old;

    int draft;
    bool is_named;
    int turns; /* spent waiting for the name */
    char draft_name[40];
    char draft_link[40]; /* in /proc */
} replacement;

/* Enters the folders of `name`, and leaves its last component. */
static o8_status descend(replacement *self) {
    char *slash = strrchr(self->name, '/');
    if (!slash && self->folder != AT_FDCWD) return O8_OK;
    if (slash) *slash = '\0';
    const char *path = slash == self->name ? "/" : self->name;
    int folder = openat(self->folder, slash ? path : ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0) return O8_IO_FAILURE("open its directory", errno);
    if (self->folder >= 0) close(self->folder);
    self->folder = folder;
    if (slash) memmove(self->name, slash + 1, strlen(slash + 1) + 1);
    if (!*self->name) memcpy(self->name, ".", 2);
    return O8_OK;
}

static o8_status find_target(replacement *self, const char *path) {
    if (strlen(path) >= sizeof self->name) return O8_IO_FAILURE("create it", ENAMETOOLONG);
    if (!*path) return O8_IO_FAILURE("create it", ENOENT);
    /* By the whole path first, since the kernel has rules on whose links may be followed. */
    self->exists = stat(path, &self->old) == 0;
    if (!self->exists && errno != ENOENT) return O8_IO_FAILURE("create it", errno);
    if (self->exists) O8_TRY(o8_check_regular(&self->old));
    if (self->exists && faccessat(AT_FDCWD, path, W_OK, AT_EACCESS))
        return O8_IO_FAILURE("replace it", errno);
    memcpy(self->name, path, strlen(path) + 1);
    for (int links = 0; links <= MOST_LINKS; links++) {
        char link[PATH_MAX];
        O8_TRY(descend(self));
        ssize_t length = readlinkat(self->folder, self->name, link, sizeof link - 1);
        if (length < 0)
            return errno == EINVAL || errno == ENOENT ? O8_OK : O8_IO_FAILURE("create it", errno);
        *(char *)mempcpy(self->name, link, (size_t)length) = '\0';
    }
    return O8_IO_FAILURE("create it", ELOOP);
}

/* Goes on where the file system has no locks. Of two saves at once, one may then fail. */
static void lock(int file) {
    while (flock(file, LOCK_EX) && errno == EINTR) continue;
}

/* Unlocks explicitly, since a process forked meanwhile shares the lock. */
static void unlock_and_close(int file) {
    flock(file, LOCK_UN);
    close(file);
}

static bool has_draft_name(const replacement *self, int file) {
    struct stat held, named;
    return !fstat(file, &held) &&
           !fstatat(self->folder, self->draft_name, &named, AT_SYMLINK_NOFOLLOW) &&
           held.st_dev == named.st_dev && held.st_ino == named.st_ino;
}

/* Waits for the save that holds the draft's name, or removes what a killed one left there. */
static o8_status vacate_draft_name(replacement *self) {
    if (++self->turns > MOST_TURNS) return O8_IO_FAILURE("create a file in its directory", EBUSY);
    int other = openat(self->folder, self->draft_name,
                       O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    int error = other < 0 ? errno : 0;
    if (other >= 0) {
        lock(other);
        if (has_draft_name(self, other) && unlinkat(self->folder, self->draft_name, 0))
            error = errno;
        unlock_and_close(other);
    }
    if (error == 0 || error == ENOENT) return O8_OK;
    o8_set_io_error("remove it", error);
    o8_prefix_error("%s is in the way", self->draft_name);
    return O8_IO_ERROR;
}

static bool create_unnamed(replacement *self, mode_t mode) {
    self->draft = openat(self->folder, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
    if (self->draft < 0) return false;
    (void)snprintf(self->draft_link, sizeof self->draft_link, "/proc/self/fd/%d", self->draft);
    if (access(self->draft_link, F_OK) == 0) {
        lock(self->draft);
        return true;
    }
    close(self->draft);
    return false;
}

static o8_status create_named(replacement *self, mode_t mode) {
    for (;;) {
        self->draft =
            openat(self->folder, self->draft_name, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
        if (self->draft < 0) {
            if (errno != EEXIST) return O8_IO_FAILURE("create a file in its directory", errno);
            O8_TRY(vacate_draft_name(self));
            continue;
        }
        lock(self->draft);
        /* Until it was locked, another save could take it for a leftover. */
        self->is_named = has_draft_name(self, self->draft);
        if (self->is_named) return O8_OK;
        unlock_and_close(self->draft);
    }
}

static o8_status create_draft(replacement *self) {
    (void)snprintf(self->draft_name, sizeof self->draft_name, ".optim8-%016" PRIx64 ".partial",
                   o8_checksum(self->name, strlen(self->name), 0));
    mode_t mode = self->exists ? S_IRUSR | S_IWUSR : DEFFILEMODE;
    if (!create_unnamed(self, mode)) O8_TRY(create_named(self, mode));
    if (!self->exists) return O8_OK;
    /* As far as this user and file system allow. Another group must not inherit the rights. */
    mode = self->old.st_mode & ACCESSPERMS;
    if (fchown(self->draft, self->old.st_uid, self->old.st_gid) &&
        fchown(self->draft, (uid_t)-1, self->old.st_gid))
        mode &= ~S_IRWXG | (mode & S_IRWXO) << 3;
    fchmod(self->draft, mode);
    return O8_OK;
}

static o8_status publish(replacement *self) {
    if (fsync(self->draft)) return O8_IO_FAILURE("write it", errno);
    while (!self->is_named &&
           linkat(AT_FDCWD, self->draft_link, self->folder, self->draft_name, AT_SYMLINK_FOLLOW)) {
        if (errno != EEXIST) return O8_IO_FAILURE("create a file in its directory", errno);
        O8_TRY(vacate_draft_name(self));
    }
    if (!has_draft_name(self, self->draft))
        return O8_FAIL(O8_IO_ERROR, "another process removed the file while it was written");
    if (renameat(self->folder, self->draft_name, self->folder, self->name))
        return O8_IO_FAILURE("replace it", errno);
    /* EINVAL: this file system has nothing to flush for a directory. */
    if (fsync(self->folder) && errno != EINVAL)
        return O8_IO_FAILURE("flush its directory after replacing it", errno);
    return O8_OK;
}

o8_status o8_replace_file(const char *path, o8_fill_fn fill, void *context) {
    replacement self = {.folder = AT_FDCWD, .draft = -1};
    o8_status status = find_target(&self, path);
    if (status == O8_OK) status = create_draft(&self);
    if (status == O8_OK) status = fill(context, self.draft);
    if (status == O8_OK) status = publish(&self);
    if (self.draft >= 0) {
        if (has_draft_name(&self, self.draft)) unlinkat(self.folder, self.draft_name, 0);
        unlock_and_close(self.draft);
    }
    if (self.folder >= 0) close(self.folder);
    return status;
}
