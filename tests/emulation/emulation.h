/* What the emulation can tell a test and a real device cannot. */
#ifndef O8_EMULATION_H
#define O8_EMULATION_H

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

#ifdef __cplusplus
}
#endif
#endif
