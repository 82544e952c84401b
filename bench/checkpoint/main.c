/* Times saving and loading beside a plain write and read of the same state. */
#include "support/fail.h"
#include "support/settings.h"

#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <limits.h>
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { ROW = 4096, TENSOR_MEGABYTES = 16, ROUNDS = 6 };

static const char usage[] =
    "Usage: o8_bench_checkpoint [OPTION]...\n"
    "Times saving and loading AdamW state on the CPU, beside write() with fsync() and read().\n"
    "\n"
    "  --megabytes N  of state, rounded up to a multiple of 16 (default 1024)\n"
    "  --bits N       of the state: 8 (default) or 32\n"
    "  --threads N    for the library (default: all); the plain calls take one\n"
    "  --folder PATH  where the file goes (default: the current folder)\n";

static o8_optimizer *optimizer;
static char path[PATH_MAX];

static void save(void) { require_ok(o8_optimizer_save(optimizer, path, NULL)); }
static void load(void) { require_ok(o8_optimizer_load(optimizer, path, NULL, NULL)); }

static void move_plainly(bool writes) {
    int file = open(path, writes ? O_WRONLY | O_CREAT : O_RDONLY, 0600);
    o8_param param;
    for (size_t i = 0; i < o8_optimizer_tensor_count(optimizer); i++) {
        require_ok(o8_optimizer_param(optimizer, i, &param));
        void *state = param.state->values[0].data;
        size_t bytes = param.state->total_bytes;
        if ((writes ? write(file, state, bytes) : read(file, state, bytes)) != (ssize_t)bytes)
            fail("cannot %s all of %s", writes ? "write" : "read", path);
    }
    if ((writes && fsync(file)) || close(file)) fail("%s: %s", path, strerror(errno));
}

static void write_plainly(void) { move_plainly(true); }
static void read_plainly(void) { move_plainly(false); }

static void drop_from_cache(void) {
    int file = open(path, O_RDONLY);
    if (posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED)) fail("cannot drop %s from the cache", path);
    close(file);
}

static void remove_file(void) { unlink(path); }

static double time_of(void (*action)(void)) {
    double start = omp_get_wtime();
    action();
    return omp_get_wtime() - start;
}

enum { WRITE, CACHED_READ, COLD_READ, OPERATIONS };

/* Keeps the best times: the disk and the page cache add seconds to either side at random. */
static void run_round(double best[OPERATIONS], void (*writer)(void), void (*reader)(void)) {
    best[WRITE] = fmin(best[WRITE], time_of(writer));
    best[CACHED_READ] = fmin(best[CACHED_READ], time_of(reader));
    drop_from_cache();
    best[COLD_READ] = fmin(best[COLD_READ], time_of(reader));
    remove_file();
}

static void compare(void) {
    static const char *const names[] = {"save", "load, cached", "load, from disk"};
    double ours[] = {INFINITY, INFINITY, INFINITY}, plain[] = {INFINITY, INFINITY, INFINITY};
    for (int turn = 0; turn < 2 * ROUNDS; turn++) {
        /* In the order A B B A, so that neither always inherits the other's leftovers. */
        if ((turn + 1) & 2)
            run_round(ours, save, load);
        else
            run_round(plain, write_plainly, read_plainly);
    }
    printf("%-16s %10s %10s %6s   (best of %d)\n", "", "optim8 s", "plain s", "ratio", ROUNDS);
    for (int i = 0; i < OPERATIONS; i++)
        printf("%-16s %10.3f %10.3f %6.2f\n", names[i], ours[i], plain[i], ours[i] / plain[i]);
}

/* One step fills the state. The weights are not looked at again, so they are freed. */
static void make_state(int megabytes, int bits, int threads) {
    o8_options options = o8_default_options(O8_ADAMW);
    o8_config config = o8_default_config();
    options.state_bits = bits;
    config.device.threads = threads;
    require_ok(o8_optimizer_create(&optimizer, &options, &config));
    size_t size = ((size_t)TENSOR_MEGABYTES << 20) / (2 * (size_t)bits / 8);
    size_t count = (size_t)(megabytes + TENSOR_MEGABYTES - 1) / TENSOR_MEGABYTES;
    uint16_t *weights = allocate_zeroed(count * size, sizeof *weights);
    uint16_t *grad = allocate_zeroed(size, sizeof *grad);
    for (size_t i = 0; i < size; i++)
        grad[i] = (uint16_t)(0x3c00 + (i * 0x9e3779b9U >> 16 & 0x81ff));
    for (size_t i = 0; i < count; i++) {
        o8_tensor tensor =
            o8_make_tensor(NULL, weights + i * size, grad, O8_BF16, (int64_t)size / ROW, ROW);
        require_ok(o8_optimizer_add_tensor(optimizer, 0, &tensor, NULL));
    }
    require_ok(o8_optimizer_step(optimizer, NULL));
    free(grad);
    free(weights);
}

int main(int argc, char **argv) {
    static const struct option flags[] = {{"megabytes", required_argument, NULL, 'm'},
                                          {"bits", required_argument, NULL, 'b'},
                                          {"threads", required_argument, NULL, 't'},
                                          {"folder", required_argument, NULL, 'f'},
                                          {"help", no_argument, NULL, 'h'},
                                          {NULL, 0, NULL, 0}};
    int megabytes = 1024, bits = 8, threads = 0;
    const char *folder = ".";
    for (int key; (key = getopt_long(argc, argv, "h", flags, NULL)) != -1;) {
        switch (key) {
        case 'm': megabytes = (int)parse_count("megabytes", optarg, 1 << 20); break;
        case 'b': bits = (int)parse_count("bits", optarg, 32); break;
        case 't': threads = (int)parse_count("threads", optarg, 1024); break;
        case 'f': folder = optarg; break;
        case 'h': fputs(usage, stdout); return EXIT_SUCCESS;
        default: fail("see --help");
        }
    }
    if (optind < argc) fail("unexpected argument '%s'; see --help", argv[optind]);
    snprintf(path, sizeof path, "%s/o8-bench-XXXXXX", folder);
    int file = mkstemp(path);
    if (file < 0 || close(file) || atexit(remove_file))
        fail("cannot create a file in %s: %s", folder, strerror(errno));

    make_state(megabytes, bits, threads);
    o8_stats stats;
    require_ok(o8_optimizer_stats(optimizer, &stats, NULL));
    printf("%zu bytes of %d-bit state, %d threads\n", stats.state_bytes, bits,
           threads ? threads : omp_get_max_threads());
    compare();
    o8_optimizer_destroy(optimizer);
    return EXIT_SUCCESS;
}
