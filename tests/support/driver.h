/* The CUDA driver, for tests in builds that have the back end. */
#ifndef O8_TESTS_DRIVER_H
#define O8_TESTS_DRIVER_H

#include "common/cuda_driver.h"
#include "tests/standin/standin.h"

#include <optim8/optim8.h>

#define REQUIRE_CUDA(call) require_cuda(__FILE__, __LINE__, call)
void require_cuda(const char *file, int line, CUresult result);

/* NULL unless the driver that open_cuda() found is the stand-in. */
extern const o8_standin_controls *standin;

/* Loads the driver, and makes no context. */
void open_cuda(void);

CUcontext current_context(void);

/* On the current device, and unordered with the default stream, so that work queued there by
 * mistake shows. Like the graphs below, it lasts until the test ends. */
CUstream new_stream(void);

/* Capture fails if anything allocates, waits or uses the default stream. `status` is that of the
 * calls in between. */
void begin_capture(CUstream stream);
CUgraph end_capture(CUstream stream, o8_status status);
CUgraphExec instantiate(CUgraph graph);

#endif
