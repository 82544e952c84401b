// AddressSanitizer's interface. Without it, ASAN_POISON_MEMORY_REGION and its inverse do nothing.
#pragma once

#include <sanitizer/asan_interface.h>

#if defined(__SANITIZE_ADDRESS__)
#define O8_EMULATION_ASAN 1
#elif defined(__has_feature)
#define O8_EMULATION_ASAN __has_feature(address_sanitizer)
#else
#define O8_EMULATION_ASAN 0
#endif
