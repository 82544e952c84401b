/* Works out what a handle becomes when it takes on a checkpoint. */
#ifndef O8_CHECKPOINT_MATCH_H
#define O8_CHECKPOINT_MATCH_H

#include "src/checkpoint/checkpoint.h"

typedef struct o8_match {
    o8_options *groups; /* as many as the checkpoint has */
    o8_record *records; /* in the handle's order, with its tensors' pointers and none to state */
    size_t *sources;    /* the number of each in the checkpoint */
} o8_match;

/* Whether it fails or not, the caller clears `match`, which starts as zeros. */
o8_status o8_match_checkpoint(o8_match *match, const o8_optimizer *optimizer,
                              const o8_checkpoint *saved, bool convert);
void o8_clear_match(o8_match *match);

#endif
