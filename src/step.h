#ifndef O8_SRC_STEP_H
#define O8_SRC_STEP_H

#include <optim8/optim8.h>

/* o8_step() for the handle's structs, which are complete whatever size they show. */
o8_status o8_step_complete(const o8_config *config, const o8_param *params, size_t count,
                           o8_step_state *step_state, const o8_workspace *workspace, void *stream);

#endif
