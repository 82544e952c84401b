#include "faults.h"

#include "../support/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <malloc.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool lacks_unnamed_files, moves_in_dribbles;
void (*before_reading)(size_t offset);

static struct {
    fault_kind kind;
    long first;
    bool lasting;
    atomic_long calls;
} armed = {.kind = FAULT_KINDS};

static atomic_long blocks, bytes_in_use, peak_bytes;

static bool fails(fault_kind kind) {
    static const int errors[] = {[ALLOCATION] = ENOMEM, [READING] = EIO, [WRITING] = ENOSPC};
    if (kind != armed.kind) return false;
    long call = armed.calls++;
    if (call < armed.first || (call > armed.first && !armed.lasting)) return false;
    errno = errors[kind];
    return true;
}

#ifdef O8_HAVE_CUDA
static CUresult fail_device_allocation(const char *function) {
    bool allocates = strstr(function, "cuMemAlloc");
    return allocates && fails(ALLOCATION) ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}
#endif

void arm_fault(fault_kind kind, long first, bool lasting) {
#ifdef O8_HAVE_CUDA
    if (standin) standin->intercept(fail_device_allocation);
#endif
    armed.first = first;
    armed.lasting = lasting;
    armed.calls = 0;
    armed.kind = kind;
}

bool disarm_fault(void) {
    armed.kind = FAULT_KINDS;
    return armed.calls > armed.first;
}

heap_use take_heap_use(void) {
    heap_use use = {blocks, bytes_in_use, atomic_exchange(&peak_bytes, bytes_in_use)};
#ifdef O8_HAVE_CUDA
    if (standin) use.blocks += (long)standin->read_counters().live_allocations;
#endif
    return use;
}

static void *tally(void *block, long sign) {
    if (!block) return NULL;
    blocks += sign;
    long change = sign * (long)malloc_usable_size(block);
    long now = atomic_fetch_add(&bytes_in_use, change) + change;
    if (now > peak_bytes) peak_bytes = now;
    return block;
}

/* NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses): the linker's names */
#define WRAP(type, name, ...)                                                                      \
    type __real_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__)

WRAP(void *, malloc, size_t size) {
    return fails(ALLOCATION) ? NULL : tally(__real_malloc(size), 1);
}

WRAP(void *, calloc, size_t count, size_t size) {
    return fails(ALLOCATION) ? NULL : tally(__real_calloc(count, size), 1);
}

WRAP(void *, realloc, void *block, size_t size) {
    return fails(ALLOCATION) ? NULL : tally(__real_realloc(tally(block, -1), size), 1);
}

WRAP(char *, strdup, const char *text) {
    return fails(ALLOCATION) ? NULL : tally(__real_strdup(text), 1);
}

WRAP(int, posix_memalign, void **block, size_t alignment, size_t size) {
    if (fails(ALLOCATION) || __real_posix_memalign(block, alignment, size)) return ENOMEM;
    tally(*block, 1);
    return 0;
}

WRAP(void, free, void *block) { __real_free(tally(block, -1)); }

static bool is_interrupted(size_t *size) {
    static atomic_uint calls;
    if (!moves_in_dribbles) return false;
    if (*size > 7) *size = 7;
    errno = EINTR;
    return calls++ % 3 == 0;
}

WRAP(ssize_t, pread, int file, void *data, size_t size, off_t offset) {
    if (before_reading) before_reading((size_t)offset);
    return fails(READING) || is_interrupted(&size) ? -1 : __real_pread(file, data, size, offset);
}

WRAP(ssize_t, pwrite, int file, const void *data, size_t size, off_t offset) {
    return fails(WRITING) || is_interrupted(&size) ? -1 : __real_pwrite(file, data, size, offset);
}

WRAP(int, fsync, int file) { return fails(WRITING) ? -1 : __real_fsync(file); }

WRAP(int, linkat, int from_folder, const char *from, int to_folder, const char *to, int flags) {
    return fails(WRITING) ? -1 : __real_linkat(from_folder, from, to_folder, to, flags);
}

WRAP(int, renameat, int from_folder, const char *from, int to_folder, const char *to) {
    return fails(WRITING) ? -1 : __real_renameat(from_folder, from, to_folder, to);
}

WRAP(int, openat, int folder, const char *path, int flags, ...) {
    bool is_unnamed = (flags & O_TMPFILE) == O_TMPFILE, creates = is_unnamed || flags & O_CREAT;
    va_list rest;
    va_start(rest, flags);
    mode_t mode = creates ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    if (!is_unnamed || !lacks_unnamed_files) return __real_openat(folder, path, flags, mode);
    errno = EOPNOTSUPP;
    return -1;
}

__attribute__((constructor)) static void cover_jansson(void) {
    json_set_alloc_funcs(__wrap_malloc, __wrap_free);
}
/* NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses) */
