/* From an o8_device to its back end. */
#ifndef O8_SRC_DEVICE_H
#define O8_SRC_DEVICE_H

#include "kernels/backend.h"

/* On success, the caller ends the session with o8_close(). */
o8_status o8_open(o8_session *session, o8_device device, void *stream);

/* Returns `status`, with the back end's failure as the message if it had one. */
o8_status o8_close(o8_session *session, o8_status status);

/* Passes NULL. */
o8_status o8_check_reach(o8_session *session, const char *field, const void *address);

#endif
