/* Uses only what release 0.1.0 has, and prints a digest of the weights. Every struct that goes in
 * or is filled ends at a page that cannot be touched, so a library that takes it for longer
 * crashes. */
#include <optim8/optim8.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef OPTIONS_BYTES
_Static_assert(sizeof(o8_options) == OPTIONS_BYTES, "this is not the old header");
#endif

#define TRY(call) ((call) == O8_OK ? (void)0 : fail(#call))
/* NOLINTNEXTLINE(bugprone-macro-parentheses): it is a type */
#define FENCED(type, value) ((type *)fenced((type[]){value}, sizeof(type)))

enum { SIZE = 8192 };
static float weights[3][SIZE], grad[SIZE];

static void fail(const char *what) {
    fprintf(stderr, "%s: %s\n", what, o8_last_error());
    exit(EXIT_FAILURE);
}

static void *fenced(const void *contents, size_t bytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED || mprotect(pages + page, page, PROT_NONE)) fail("mmap");
    return memcpy(pages + page - bytes, contents, bytes);
}

static o8_tensor *tensor_of(float *weight) {
    return FENCED(o8_tensor, o8_make_tensor("w", weight, grad, O8_F32, 16, SIZE / 16));
}

/* Copies of the handle's views go back in. */
static void change_and_step(o8_optimizer *optimizer) {
    o8_options *options = FENCED(o8_options, *o8_optimizer_options(optimizer, 0));
    o8_config *config = FENCED(o8_config, *o8_optimizer_config(optimizer));
    options->beta1 /= 2;
    config->max_grad_norm += 1;
    TRY(o8_optimizer_set_options(optimizer, 0, options));
    TRY(o8_optimizer_set_config(optimizer, config));
    TRY(o8_optimizer_step(optimizer, NULL));
}

static void use_handle(const char *path) {
    o8_optimizer *optimizer = NULL;
    o8_options *options = FENCED(o8_options, o8_default_options(O8_SGD));
    o8_options_init(options, sizeof *options, O8_ADAMW);
    TRY(o8_optimizer_create(&optimizer, options, NULL));
    TRY(o8_optimizer_add_tensor(optimizer, 0, tensor_of(weights[0]), NULL));
    change_and_step(optimizer);
    TRY(o8_optimizer_save(optimizer, path, NULL));
    TRY(o8_optimizer_load(optimizer, path, FENCED(o8_load_options, o8_default_load_options()),
                          NULL));
    change_and_step(optimizer);
    o8_optimizer_destroy(optimizer);
}

static void rebuild_from_checkpoint(const char *path) {
    o8_checkpoint *checkpoint = NULL;
    o8_checkpoint_summary summary;
    o8_param saved;
    o8_state_header header;
    o8_optimizer *optimizer = NULL;
    TRY(o8_checkpoint_open(&checkpoint, path));
    TRY(o8_checkpoint_summarize(checkpoint, &summary));
    TRY(o8_checkpoint_param(checkpoint, 0, &saved, &header));
    TRY(o8_optimizer_create(&optimizer, FENCED(o8_options, *saved.options),
                            FENCED(o8_config, *summary.config)));
    o8_tensor *tensor = FENCED(o8_tensor, *saved.tensor);
    tensor->weight = weights[1];
    tensor->grad = grad;
    TRY(o8_optimizer_add_tensor(optimizer, 0, tensor, NULL));
    o8_checkpoint_close(checkpoint);
    change_and_step(optimizer);
    o8_optimizer_destroy(optimizer);
}

static void use_core(void) {
    static float moment[SIZE];
    o8_state *state = FENCED(o8_state, (o8_state){0});
    o8_param param = {tensor_of(weights[2]), FENCED(o8_options, o8_default_options(O8_LION)),
                      state};
    o8_config *config = FENCED(o8_config, o8_default_config());
    TRY(o8_state_describe(state, param.tensor, param.options));
    void *memory = calloc(1, state->total_bytes);
    TRY(o8_state_bind(state, memory));
    TRY(o8_step(config, &param, 1, NULL, NULL, NULL));
    TRY(o8_state_to_f32(config->device, &param, (float *[O8_MAX_STATES]){moment}, NULL));
    TRY(o8_state_from_f32(config->device, &param, (const float *[O8_MAX_STATES]){moment}, 1, NULL));
    TRY(o8_step(config, &param, 1, NULL, NULL, NULL));
    free(memory);
}

int main(void) {
    const char *path = "abi.safetensors";
    for (int i = 0; i < SIZE; i++) grad[i] = (float)(i % 37 - 18) + 0.5F;
    use_handle(path);
    rebuild_from_checkpoint(path);
    use_core();
    uint64_t digest = 0;
    for (size_t i = 0; i < sizeof weights; i++) digest = digest * 31 + ((uint8_t *)weights)[i];
    printf("%016" PRIx64 "\n", digest);
    return weights[0][0] > 0 && weights[1][0] > 0 && weights[2][0] > 0 ? EXIT_SUCCESS
                                                                       : EXIT_FAILURE;
}
