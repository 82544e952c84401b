/* Takes a step and saves it, which needs every library that optim8 links. Prints why CUDA is
 * missing, if it is. */
#include <optim8/optim8.h>
#include <stdio.h>

enum { N = 1 << 18 };
static float weight[N], grad[N];

int main(void) {
    for (int i = 0; i < N; i++) grad[i] = 1;
    o8_options options = o8_default_options(O8_ADAMW);
    o8_tensor tensor = o8_make_tensor("weight", weight, grad, O8_F32, 1, N);
    o8_optimizer *optimizer = NULL;
    bool failed = o8_optimizer_create(&optimizer, &options, NULL) ||
                  o8_optimizer_add_tensor(optimizer, 0, &tensor, NULL) ||
                  o8_optimizer_step(optimizer, NULL) ||
                  o8_optimizer_save(optimizer, "optimizer.safetensors", NULL);
    o8_optimizer_destroy(optimizer);
    if (failed || o8_device_check((o8_device){.kind = O8_CUDA}, NULL)) puts(o8_last_error());
    return failed || !(weight[N - 1] > -1.01e-3F && weight[N - 1] < -0.99e-3F);
}
