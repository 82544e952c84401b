/* Converts saved state to another width or codec, a slice at a time and on the host, so that it
 * takes no device memory and gives the same bits everywhere. */
#ifndef O8_CHECKPOINT_REENCODE_H
#define O8_CHECKPOINT_REENCODE_H

#include "src/checkpoint/checkpoint.h"

typedef struct o8_reencoder {
    const o8_checkpoint *saved;
    o8_session *device;
    char *scratch;
    uint64_t digest; /* of all that has been read from the file */
} o8_reencoder;

bool o8_needs_reencoding(const o8_record *source, const o8_record *target);

/* For free(). NULL without memory. */
char *o8_new_scratch(void);

/* Writes the target's values and scales or, in a trial, only refuses what has no code. Allocates
 * nothing. */
o8_status o8_reencode(o8_reencoder *self, const o8_record *source, const o8_record *target,
                      bool is_trial);

#endif
