/* Failure messages, and the checks that every kind of argument shares. */
#ifndef O8_SRC_ERROR_H
#define O8_SRC_ERROR_H

#include <optim8/optim8.h>

#if defined(__MINGW32__) && !defined(__clang__)
#define O8_PRINTF_STYLE gnu_printf /* plain printf would mean msvcrt.dll's, which has no %zu */
#else
#define O8_PRINTF_STYLE printf
#endif
#define O8_PRINTF(format_index)                                                                    \
    __attribute__((cold, format(O8_PRINTF_STYLE, format_index, (format_index) + 1)))

O8_PRINTF(1) void o8_set_error(const char *format, ...);

/* Puts "<text>: " before the present message. */
O8_PRINTF(1) void o8_prefix_error(const char *format, ...);

/* Macros, so that compilers and analysers see which status results. */
#define O8_FAIL(status, ...) (o8_set_error(__VA_ARGS__), (status))
#define O8_REFUSE(...) O8_FAIL(O8_INVALID_ARGUMENT, __VA_ARGS__)
#define O8_NO_MEMORY O8_FAIL(O8_OUT_OF_MEMORY, "out of memory")

#define O8_TRY(call)                                                                               \
    do {                                                                                           \
        o8_status status_ = (call);                                                                \
        if (status_ != O8_OK) return status_;                                                      \
    } while (0)

#define O8_REQUIRE(pointer)                                                                        \
    do {                                                                                           \
        if (!(pointer)) return O8_REFUSE(#pointer " is NULL");                                     \
    } while (0)

/* An array may be NULL only if it is not `needed`. The alignment is a power of two. */
static inline o8_status o8_check_array(const char *field, const void *address, bool needed,
                                       size_t alignment) {
    if (!address && needed) return O8_REFUSE("%s is NULL", field);
    if ((uintptr_t)address & (alignment - 1))
        return O8_REFUSE("%s is not aligned to %zu bytes", field, alignment);
    return O8_OK;
}

#endif
