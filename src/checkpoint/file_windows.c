/* Paths are UTF-8. A handle has 32 bits that matter, so it passes for an int. */
#include "src/checkpoint/checkpoint.h"
#include "src/checkpoint/file.h"

#include <stdio.h>
#include <stdlib.h>
#include <wchar.h>
#include <windows.h>

enum {
    PATH_UNITS = 4096,
    LONGEST_MOVE = 1 << 30,
    SHARE_ALL = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE,
    /* A reader or a virus scanner may hold a file for a while. */
    PAUSE_MS = 10,
    MOST_PAUSES = 500
};

#define LAST_FAILURE(action) O8_IO_FAILURE(action, (int)GetLastError())

void o8_set_io_error(const char *action, int error) {
    wchar_t wide[256] = L"";
    char text[3 * 256] = "";
    (void)FormatMessageW(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS |
                             FORMAT_MESSAGE_MAX_WIDTH_MASK,
                         NULL, (DWORD)error, 0, wide, ARRAYSIZE(wide), NULL);
    (void)WideCharToMultiByte(CP_UTF8, 0, wide, -1, text, sizeof text, NULL, NULL);
    o8_set_error("cannot %s: %s(error %d)", action, text, error);
}

/* Makes it absolute, in the form that may be longer than MAX_PATH. */
static o8_status widen(const char *path, wchar_t wide[PATH_UNITS]) {
    wchar_t full[PATH_UNITS - 8];
    if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, wide, PATH_UNITS))
        return O8_FAIL(O8_IO_ERROR, "the path is %s",
                       GetLastError() == ERROR_INSUFFICIENT_BUFFER ? "too long" : "not UTF-8");
    DWORD length = GetFullPathNameW(wide, ARRAYSIZE(full), full, NULL);
    if (length == 0) return O8_IO_FAILURE("find it", ERROR_PATH_NOT_FOUND);
    if (length >= ARRAYSIZE(full)) return O8_FAIL(O8_IO_ERROR, "the path is too long");
    bool is_on_drive = full[0] != L'\\',
         is_on_share = !is_on_drive && full[2] != L'?' && wcsncmp(full, L"\\\\.\\", 4) != 0;
    wcscpy(wide, is_on_drive ? L"\\\\?\\" : is_on_share ? L"\\\\?\\UNC" : L"");
    wcscat(wide, full + is_on_share);
    return O8_OK;
}

/* With backup semantics a directory opens too, and can then be refused as one. */
static HANDLE open_existing(const wchar_t *path, DWORD access) {
    return CreateFileW(path, access, SHARE_ALL, NULL, OPEN_EXISTING,
                       FILE_FLAG_BACKUP_SEMANTICS | FILE_FLAG_SEQUENTIAL_SCAN, NULL);
}

static o8_status measure_regular(HANDLE file, uint64_t *bytes) {
    FILE_STANDARD_INFO about;
    if (GetFileType(file) != FILE_TYPE_DISK)
        return O8_FAIL(O8_IO_ERROR, "it is not a regular file");
    if (!GetFileInformationByHandleEx(file, FileStandardInfo, &about, sizeof about))
        return LAST_FAILURE("open it");
    *bytes = (uint64_t)about.EndOfFile.QuadPart;
    return about.Directory ? O8_FAIL(O8_IO_ERROR, "it is a directory") : O8_OK;
}

o8_status o8_open_file(const char *path, int *file, uint64_t *bytes) {
    wchar_t wide[PATH_UNITS];
    *file = -1;
    O8_TRY(widen(path, wide));
    *file = HandleToLong(open_existing(wide, GENERIC_READ));
    return *file < 0 ? LAST_FAILURE("open it") : measure_regular(LongToHandle(*file), bytes);
}

void o8_close_file(int file) { CloseHandle(LongToHandle(file)); }

int o8_move_bytes(int file, void *data, size_t bytes, uint64_t offset, bool writes) {
    DWORD moved = 0;
    for (size_t done = 0; done < bytes; done += moved) {
        char *next = (char *)data + done;
        DWORD count = bytes - done < LONGEST_MOVE ? (DWORD)(bytes - done) : LONGEST_MOVE;
        OVERLAPPED place = {.Offset = (DWORD)(offset + done),
                            .OffsetHigh = (DWORD)((offset + done) >> 32)};
        if (!(writes ? WriteFile(LongToHandle(file), next, count, &moved, &place)
                     : ReadFile(LongToHandle(file), next, count, &moved, &place)))
            return (int)GetLastError();
        if (moved == 0) return ERROR_HANDLE_EOF;
    }
    return 0;
}

typedef struct draft {
    HANDLE file;
    wchar_t path[PATH_UNITS + 40], target[PATH_UNITS];
    SECURITY_ATTRIBUTES rights;
    char old_rights[1 << 17]; /* an access list has at most 64 KB */
} draft;

/* Takes the name that links lead to, and the access list, from the old file if there is one. */
static o8_status find_target(draft *self, const char *path) {
    wchar_t *target = self->target;
    O8_TRY(widen(path, target));
    bool is_taken = GetFileAttributesW(target) != INVALID_FILE_ATTRIBUTES;
    HANDLE old = INVALID_HANDLE_VALUE;
    for (int pauses = 0;; Sleep(PAUSE_MS)) {
        old = open_existing(target, GENERIC_WRITE | FILE_READ_ATTRIBUTES);
        bool is_held = old == INVALID_HANDLE_VALUE && GetLastError() == ERROR_SHARING_VIOLATION;
        if (!is_held || ++pauses > MOST_PAUSES) break;
    }
    if (old == INVALID_HANDLE_VALUE)
        return !is_taken && GetLastError() == ERROR_FILE_NOT_FOUND ? O8_OK
                                                                   : LAST_FAILURE("replace it");
    uint64_t bytes = 0;
    o8_status status = measure_regular(old, &bytes);
    DWORD length = 0;
    if (GetKernelObjectSecurity(old, DACL_SECURITY_INFORMATION, self->old_rights,
                                sizeof self->old_rights, &length))
        self->rights.lpSecurityDescriptor = self->old_rights;
    if (status == O8_OK && GetFileAttributesW(target) & FILE_ATTRIBUTE_REPARSE_POINT) {
        length = GetFinalPathNameByHandleW(old, target, PATH_UNITS, FILE_NAME_NORMALIZED);
        if (length == 0 || length >= PATH_UNITS) status = LAST_FAILURE("follow its link");
    }
    CloseHandle(old);
    return status;
}

/* The draft's lock is that nobody else may delete it while it is open. */
static o8_status create_draft(draft *self) {
    wchar_t *name = wcsrchr(wcscpy(self->path, self->target), L'\\') + 1;
    char text[40];
    (void)snprintf(text, sizeof text, O8_DRAFT_NAME,
                   o8_checksum(name, wcslen(name) * sizeof *name, 0));
    (void)MultiByteToWideChar(CP_UTF8, 0, text, -1, name, sizeof text);
    self->rights.nLength = sizeof self->rights;
    for (int pauses = 0;; Sleep(PAUSE_MS)) {
        if (!DeleteFileW(self->path) && GetLastError() == ERROR_SHARING_VIOLATION) continue;
        self->file =
            CreateFileW(self->path, GENERIC_WRITE | DELETE, FILE_SHARE_READ | FILE_SHARE_WRITE,
                        &self->rights, CREATE_NEW, FILE_ATTRIBUTE_NORMAL, NULL);
        if (self->file != INVALID_HANDLE_VALUE) return O8_OK;
        /* Access is also denied while another save's deletion is under way. */
        bool may_pass =
            GetLastError() == ERROR_FILE_EXISTS || GetLastError() == ERROR_ACCESS_DENIED;
        if (!may_pass || ++pauses > MOST_PAUSES)
            return LAST_FAILURE("create a file in its directory");
    }
}

/* Only the newer call replaces a file that someone has open, and not all file systems have it. */
static bool rename_draft(const draft *self) {
    enum { RENAME_INFO_EX = 22, REPLACE_IF_EXISTS = 1, POSIX_SEMANTICS = 2 };
    /* FILE_RENAME_INFO, with room for the name. The older call reads the first flag alone. */
    struct {
        DWORD flags;
        HANDLE folder;
        DWORD name_bytes;
        wchar_t name[PATH_UNITS];
    } request = {.flags = REPLACE_IF_EXISTS | POSIX_SEMANTICS};
    request.name_bytes = (DWORD)(wcslen(wcscpy(request.name, self->target)) * sizeof(wchar_t));
    return SetFileInformationByHandle(self->file, (FILE_INFO_BY_HANDLE_CLASS)RENAME_INFO_EX,
                                      &request, sizeof request) ||
           SetFileInformationByHandle(self->file, FileRenameInfo, &request, sizeof request);
}

static o8_status write_and_rename(draft *self, o8_fill_fn fill, void *context) {
    O8_TRY(fill(context, HandleToLong(self->file)));
    if (!FlushFileBuffers(self->file)) return LAST_FAILURE("write it");
    for (int pauses = 0; !rename_draft(self); Sleep(PAUSE_MS)) {
        bool may_pass =
            GetLastError() == ERROR_ACCESS_DENIED || GetLastError() == ERROR_SHARING_VIOLATION;
        if (!may_pass || ++pauses > MOST_PAUSES) return LAST_FAILURE("replace it");
    }
    return O8_OK;
}

o8_status o8_replace_file(const char *path, o8_fill_fn fill, void *context) {
    draft *self = calloc(1, sizeof *self);
    if (!self) return O8_NO_MEMORY;
    o8_status status = find_target(self, path);
    if (status == O8_OK) status = create_draft(self);
    if (status == O8_OK) {
        status = write_and_rename(self, fill, context);
        FILE_DISPOSITION_INFO deletion = {TRUE};
        if (status != O8_OK)
            SetFileInformationByHandle(self->file, FileDispositionInfo, &deletion, sizeof deletion);
        else if (!FlushFileBuffers(self->file))
            status = LAST_FAILURE("flush its name after replacing it");
        CloseHandle(self->file);
    }
    free(self);
    return status;
}
