/* The only use of OpenMP. It changes none of the host program's settings. */
#include "kernels/cpu/threads.h"
#include "kernels/cpu/fp_mode.h"

#include <omp.h>
#include <pthread.h>
#include <stdbool.h>

/* Ranges are taken as threads come free, since tensors differ in cost and cores in speed. */
enum { RANGES_PER_THREAD = 4 };

/* libgomp's threads do not survive fork(), and a child that calls on them waits for ever. */
static bool lost_threads;
static void note_fork(void) { lost_threads = true; }
static void watch_for_fork(void) { (void)pthread_atfork(NULL, NULL, note_fork); }

static void run_range(const o8_loop *loop, int64_t first, int64_t length) {
    o8_fp_mode mode = o8_enter_default_fp_mode();
    loop->body(loop->context, first, loop->count - first < length ? loop->count : first + length);
    o8_restore_fp_mode(mode);
}

void o8_run_loop(const o8_loop *loop, int most_threads) {
    int threads = most_threads ? most_threads : omp_get_max_threads();
    if (threads == 1 || lost_threads || loop->count < 2 * loop->grain) {
        for (int64_t first = 0; first < loop->count; first += O8_LONGEST_RANGE)
            run_range(loop, first, O8_LONGEST_RANGE);
        return;
    }
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)pthread_once(&once, watch_for_fork);
    /* The team keeps its size even for little work: libgomp ends the threads that a smaller team
     * leaves over, and the host's next parallel region would have to start them again. */
    int64_t length = loop->count / ((int64_t)threads * RANGES_PER_THREAD);
    if (length < loop->grain) length = loop->grain;
    if (length > O8_LONGEST_RANGE) length = O8_LONGEST_RANGE;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t first = 0; first < loop->count; first += length) run_range(loop, first, length);
}
