/* Structs that grow. What comes from a caller is copied over the defaults at once, and only the
 * complete copy is read. So inside the library, `struct_size` is just what views show. */
#ifndef O8_SRC_STRUCT_SIZE_H
#define O8_SRC_STRUCT_SIZE_H

#include "src/error.h"

/* The fields before these have no default. */
#define O8_LEAST_OPTIONS offsetof(o8_options, lr)
#define O8_LEAST_CONFIG offsetof(o8_config, device)
#define O8_LEAST_TENSOR offsetof(o8_tensor, state_bits)

/* `maker` is the function to get such a struct from. */
o8_status o8_check_struct_size(const char *name, size_t size, size_t least, size_t most,
                               const char *maker);

#define O8_REQUIRE_STRUCT(pointer, least, maker)                                                   \
    do {                                                                                           \
        O8_REQUIRE(pointer);                                                                       \
        if ((pointer)->struct_size != sizeof *(pointer))                                           \
            O8_TRY(o8_check_struct_size(#pointer, (pointer)->struct_size, least,                   \
                                        sizeof *(pointer), #maker));                               \
    } while (0)

/* Copies all but the size of a struct that has passed O8_REQUIRE_STRUCT. */
static inline void o8_copy_over(void *defaults, const void *given, size_t struct_size) {
    memcpy((size_t *)defaults + 1, (const size_t *)given + 1, struct_size - sizeof(size_t));
}

/* Fills a caller's struct of any size. Bytes past the defaults become zero. */
void o8_init_struct(void *target, size_t struct_size, const void *defaults, size_t bytes);

o8_status o8_check_struct_sizes(o8_struct_sizes sizes);

#endif
