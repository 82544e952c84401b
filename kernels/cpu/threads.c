#include "kernels/cpu/threads.h"
#include "kernels/cpu/fp_mode.h"
#include "system/system.h"

#include <stdatomic.h>

/* Ranges are taken as threads come free, since tensors differ in cost and cores in speed. */
enum { RANGES_PER_THREAD = 4 };

typedef struct range_queue {
    const o8_loop *loop;
    int64_t length;
    _Atomic(int64_t) next;
} range_queue;

static void run_ranges(void *context) {
    range_queue *queue = context;
    const o8_loop *loop = queue->loop;
    const int64_t length = queue->length;
    o8_fp_mode mode = o8_enter_default_fp_mode();
    for (int64_t first; (first = atomic_fetch_add(&queue->next, length)) < loop->count;)
        loop->body(loop->context, first,
                   loop->count - first < length ? loop->count : first + length);
    o8_restore_fp_mode(mode);
}

void o8_run_loop(const o8_loop *loop, int most_threads) {
    range_queue queue = {loop, O8_LONGEST_RANGE, 0};
    int threads = most_threads ? most_threads : o8_default_thread_count();
    if (threads == 1 || loop->count < 2 * loop->grain) {
        run_ranges(&queue);
        return;
    }
    /* The team keeps its size even for little work: libgomp ends the threads that a smaller team
     * leaves over, and the host's next parallel region would have to start them again. */
    queue.length = loop->count / ((int64_t)threads * RANGES_PER_THREAD);
    if (queue.length < loop->grain) queue.length = loop->grain;
    if (queue.length > O8_LONGEST_RANGE) queue.length = O8_LONGEST_RANGE;
    o8_run_on_threads(threads, run_ranges, &queue);
}
