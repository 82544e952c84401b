/* Whether a caller's master holds the tensor's weights. A step writes the weights from the master,
 * so one that does not would replace them in silence. */
#ifndef O8_SRC_MASTER_H
#define O8_SRC_MASTER_H

#include "src/device.h"

/* Both pass a tensor without a master. This one waits for the stream. */
o8_status o8_compare_master(o8_session *session, const o8_tensor *tensor);

/* Looks at a few elements, in host memory, which costs a step next to nothing. */
o8_status o8_sample_master(const o8_tensor *tensor);

#endif
