/* Times this build's CPU step beside another build's, in one process and on tensors in cache, where
 * arithmetic is the limit. */
#include "fail.h"
#include "settings.h"

#include <dlfcn.h>
#include <getopt.h>
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

enum { GRADIENTS = 2, WARM_UP_STEPS = 20 };

static const char usage[] =
    "Usage: o8_bench_against [OPTION]... LIBRARY\n"
    "Times AdamW on one CPU thread, in turns with LIBRARY, the liboptim8.so of another commit.\n"
    "Prints medians over the turns: ns a parameter, and this build's time as a share of the\n"
    "other's and of its own on rows of 4096.\n"
    "\n"
    "  --size N     parameters, rounded down to whole rows (default 256K)\n"
    "  --isa NAME   CPU kernels: best (default), portable, avx2, avx512 or neon\n"
    "  --repeats N  turns (default 1001)\n";

/* The first row length of each dtype and codec is the even one. */
static const struct contest {
    o8_dtype dtype;
    o8_codec codec;
    int row_length;
} contests[] = {{O8_F32, O8_CODEC_ADAPTIVE, 4096},  {O8_F32, O8_CODEC_ADAPTIVE, 50257},
                {O8_F32, O8_CODEC_ADAPTIVE, 4099},  {O8_F32, O8_CODEC_ADAPTIVE, 1023},
                {O8_F32, O8_CODEC_ADAPTIVE, 257},   {O8_F32, O8_CODEC_ADAPTIVE, 77},
                {O8_BF16, O8_CODEC_ADAPTIVE, 4096}, {O8_BF16, O8_CODEC_ADAPTIVE, 50257},
                {O8_BF16, O8_CODEC_ADAPTIVE, 4099}, {O8_BF16, O8_CODEC_ADAPTIVE, 1023},
                {O8_BF16, O8_CODEC_ADAPTIVE, 257},  {O8_BF16, O8_CODEC_ADAPTIVE, 77},
                {O8_F32, O8_CODEC_DYNAMIC, 4096},   {O8_BF16, O8_CODEC_DYNAMIC, 4096}};

#define FUNCTIONS(X)                                                                               \
    X(o8_optimizer_create)                                                                         \
    X(o8_optimizer_add_tensor)                                                                     \
    X(o8_optimizer_set_grad) X(o8_optimizer_step) X(o8_optimizer_destroy) X(o8_last_error)

typedef struct library {
#define MEMBER(name) __typeof__(name) *(name);
    FUNCTIONS(MEMBER)
} library;

static library open_library(const char *path) {
    void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!handle) fail("%s", dlerror());
    library other;
#define LOOK_UP(name)                                                                              \
    other.name = dlsym(handle, #name);                                                             \
    if (!other.name) fail("%s", dlerror());
    FUNCTIONS(LOOK_UP)
    return other;
}

typedef struct runner {
    const library *calls;
    o8_optimizer *optimizer;
    void *weight, *grads[GRADIENTS];
    size_t size, bytes;
} runner;

static void check(const runner *self, o8_status status) {
    if (status != O8_OK) fail("%s", self->calls->o8_last_error());
}

/* Uniform about zero, with scales that differ by decades. */
static void *random_array(const runner *self, o8_dtype dtype, unsigned short seed) {
    unsigned short state[3] = {seed, 1, 2};
    const size_t width = dtype == O8_F32 ? 4 : 2;
    char *array = aligned_alloc(64, self->bytes / 64 * 64 + 64);
    if (!array) fail("out of memory for %zu bytes", self->bytes);
    for (size_t i = 0; i < self->size; i++) {
        const float scale = (float)exp(-4 * erand48(state));
        const float value = scale * (float)(erand48(state) - 0.5);
        memcpy(array + i * width, (const char *)&value + sizeof value - width, width);
    }
    return array;
}

static double time_step(const runner *self, int turn) {
    check(self,
          self->calls->o8_optimizer_set_grad(self->optimizer, 0, self->grads[turn % GRADIENTS]));
    const double start = omp_get_wtime();
    check(self, self->calls->o8_optimizer_step(self->optimizer, NULL));
    return (omp_get_wtime() - start) * 1e9 / (double)self->size;
}

static runner start_runner(const library *calls, struct contest contest, o8_isa isa, int64_t size) {
    const int64_t rows = size > contest.row_length ? size / contest.row_length : 1;
    runner self = {.calls = calls, .size = (size_t)(rows * contest.row_length)};
    self.bytes = self.size * (contest.dtype == O8_F32 ? 4 : 2);
    self.weight = random_array(&self, contest.dtype, GRADIENTS);
    for (int i = 0; i < GRADIENTS; i++) self.grads[i] = random_array(&self, contest.dtype, i);
    o8_options options = o8_default_options(O8_ADAMW);
    options.codec = contest.codec;
    options.state_bits = 8;
    o8_config config = o8_default_config();
    config.device = (o8_device){.threads = 1, .isa = isa};
    o8_tensor tensor =
        o8_make_tensor(NULL, self.weight, NULL, contest.dtype, rows, contest.row_length);
    check(&self, calls->o8_optimizer_create(&self.optimizer, &options, &config));
    check(&self, calls->o8_optimizer_add_tensor(self.optimizer, 0, &tensor, NULL));
    for (int step = 0; step < WARM_UP_STEPS; step++) time_step(&self, step);
    return self;
}

static void stop_runner(const runner *self) {
    self->calls->o8_optimizer_destroy(self->optimizer);
    free(self->weight);
    for (int i = 0; i < GRADIENTS; i++) free(self->grads[i]);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void run_contest(const library *other, struct contest contest, o8_isa isa, int64_t size,
                        int turns) {
#define OWN(name) name,
    static const library own = {FUNCTIONS(OWN)};
    const struct contest even = {contest.dtype, contest.codec, contests[0].row_length};
    const runner theirs = start_runner(other, contest, isa, size);
    const runner ours = start_runner(&own, contest, isa, size);
    const runner on_even_rows = start_runner(&own, even, isa, size);
    enum { THEIRS, OURS, OVER_THEIRS, OVER_EVEN, COLUMNS };
    double(*samples)[turns] = allocate_zeroed(COLUMNS, sizeof *samples);
    for (int turn = 0; turn < turns; turn++) {
        samples[THEIRS][turn] = time_step(&theirs, turn);
        samples[OURS][turn] = time_step(&ours, turn);
        samples[OVER_THEIRS][turn] = samples[OURS][turn] / samples[THEIRS][turn];
        samples[OVER_EVEN][turn] = samples[OURS][turn] / time_step(&on_even_rows, turn);
    }
    printf("%-7s %-8s %6d", o8_dtype_name(contest.dtype), o8_codec_name(contest.codec),
           contest.row_length);
    for (int column = 0; column < COLUMNS; column++) {
        qsort(samples[column], (size_t)turns, sizeof(double), ascending);
        printf(" %9.3f", samples[column][turns / 2]);
    }
    printf("  %s\n", memcmp(ours.weight, theirs.weight, ours.bytes) != 0 ? "differ" : "equal");
    free(samples);
    stop_runner(&theirs);
    stop_runner(&ours);
    stop_runner(&on_even_rows);
}

int main(int argc, char **argv) {
    static const struct option options[] = {{"size", required_argument, NULL, 's'},
                                            {"isa", required_argument, NULL, 'i'},
                                            {"repeats", required_argument, NULL, 'r'},
                                            {"help", no_argument, NULL, 'h'},
                                            {NULL, 0, NULL, 0}};
    int64_t size = 256 << 10;
    int turns = 1001;
    o8_isa isa = O8_ISA_BEST;
    for (int flag; (flag = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        switch (flag) {
        case 's': size = parse_count("size", optarg, INT32_MAX); break;
        case 'i': isa = parse_isa(optarg); break;
        case 'r': turns = (int)parse_count("repeats", optarg, 1 << 20); break;
        case 'h': fputs(usage, stdout); return EXIT_SUCCESS;
        default: fail("see --help");
        }
    }
    if (argc - optind != 1) fail("name one library; see --help");
    const library other = open_library(argv[optind]);
    puts("weights codec      rows  other ns   this ns  of other   of 4096  weights' bits");
    for (size_t i = 0; i < sizeof contests / sizeof *contests; i++)
        run_contest(&other, contests[i], isa, size, turns);
    return EXIT_SUCCESS;
}
