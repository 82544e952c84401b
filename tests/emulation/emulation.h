/* What the emulation can tell a test and a real device cannot. */
#ifndef O8_EMULATION_H
#define O8_EMULATION_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Totals over all threads since the process began. */
typedef struct o8_emulation_counters {
    uint64_t launches;    /* kernels queued or captured; a graph's replay adds none */
    uint64_t allocations; /* calls of cudaMalloc */
    uint64_t waits;       /* calls that would block the host until the device caught up */
} o8_emulation_counters;

o8_emulation_counters o8_emulation_read_counters(void);

/* Under AddressSanitizer, makes this part of a device allocation out of bounds to kernels until it
 * is freed. Copies can still reach it. */
void o8_emulation_guard(const void *begin, size_t bytes);

#ifdef __cplusplus
}
#endif
#endif
