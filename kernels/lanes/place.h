#ifndef O8_LANES_PLACE_H
#define O8_LANES_PLACE_H

#include <stdbool.h>
#include <stdint.h>

/* Where a chunk lies in a tensor. */
typedef struct o8_place {
    int64_t at; /* its first element */
    int left; /* elements from there to the end of the block; fewer than a chunk at a ragged end */
    bool regular; /* known when compiling to be whole, and aligned as the team likes it */
} o8_place;

#endif
