/* What this build and this machine have for CUDA, for the diagnosis. It needs no cuda.h. */
#ifndef O8_CUDA_INVENTORY_H
#define O8_CUDA_INVENTORY_H

#include <stddef.h>

/* Versions are as CUDA writes them: 12010 is 12.1. */
#define O8_CUDA_MAJOR_AND_MINOR(version) (version) / 1000, (version) % 1000 / 10

typedef struct o8_cuda_inventory {
    const char *architectures;
    int compiler_version, oldest_driver;
    int driver_version; /* 0 if there is no driver */
    int device_count;
    const char *failure; /* NULL, or why the driver cannot be used. Having no GPU is no failure */
} o8_cuda_inventory;

o8_cuda_inventory o8_cuda_take_inventory(void);

/* As "NVIDIA L4, sm_89", for an index under the inventory's count. */
void o8_cuda_name_device(int index, char *name, size_t size);

#endif
