/* Steps through the DLL with MSVC's ABI. It has no C runtime, whose headers come only with MSVC. */
#include <optim8/optim8.h>

enum { N = 4096 };
static float weight[N], grad[N];

int _fltused; /* NOLINT(bugprone-reserved-identifier): the runtime would define it */
void exit(int status);

void start(void) {
    for (int i = 0; i < N; i++) grad[i] = 1;
    o8_options options = o8_default_options(O8_ADAMW);
    o8_tensor tensor = o8_make_tensor("weight", weight, grad, O8_F32, 1, N);
    o8_optimizer *optimizer = NULL;
    bool failed = o8_options_set(&options, "lr", o8_real_value(0.5)) ||
                  o8_optimizer_create(&optimizer, &options, NULL) ||
                  o8_optimizer_add_tensor(optimizer, 0, &tensor, NULL) ||
                  o8_optimizer_step(optimizer, NULL);
    o8_optimizer_destroy(optimizer);
    exit(failed || !(weight[N - 1] > -0.501F && weight[N - 1] < -0.499F));
}
