/* The floor under a CPU step: its reads and writes, on its own buffers, with no arithmetic. */
#ifndef O8_BENCH_BARE_LOOP_H
#define O8_BENCH_BARE_LOOP_H

#include "traffic.h"

/* Which way of walking memory is fastest depends on the CPU and the streams, so there are several.
 */
enum { BARE_LOOP_FORMS = 4 };
extern const int bare_loop_forms; /* the same, for peers/native.py */

/* Updated streams keep their contents; cleared and written ones are zeroed. */
void bare_loop(const traffic *moved, int form, int threads);

#endif
