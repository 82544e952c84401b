/* Streams a checkpoint's arrays between its file and a device, through a buffer of bounded size. */
#ifndef O8_CHECKPOINT_TRANSFER_H
#define O8_CHECKPOINT_TRANSFER_H

#include "src/checkpoint/checkpoint.h"

typedef enum o8_transfer_mode {
    O8_TRANSFER_WRITE,  /* from the records' pointers; checks the contents and sets the checksums */
    O8_TRANSFER_VERIFY, /* checks contents and checksums */
    O8_TRANSFER_READ /* to those of the records' pointers that are not NULL; checks the checksums */
} o8_transfer_mode;

/* The buffer, for free(). NULL without memory. */
void *o8_new_staging(const o8_checkpoint *checkpoint);

/* Allocates nothing. */
o8_status o8_transfer(const o8_checkpoint *checkpoint, o8_transfer_mode mode, o8_session *session,
                      void *staging);

#endif
