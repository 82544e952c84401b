/* Tells a GPU's memory from the host's, in any build, without loading or starting a driver. */
#ifndef O8_SRC_HOST_MEMORY_H
#define O8_SRC_HOST_MEMORY_H

#include <optim8/optim8.h>

/* Refuses CUDA memory that the CPU cannot touch. Passes NULL, and pinned or managed memory. */
o8_status o8_check_host_memory(const char *field, const void *address);

#endif
