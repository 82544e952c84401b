/* Fits 4096 weights to a target with 8-bit AdamW. */
#include <optim8/optim8.h>
#include <stdio.h>

enum { N = 4096 };
static float weight[N], grad[N];

int main(void) {
    o8_options options = o8_default_options(O8_ADAMW);
    options.lr = 0.01;
    o8_tensor tensor = o8_make_tensor("weight", weight, grad, O8_F32, 1, N);

    o8_optimizer *optimizer = NULL;
    o8_status status = o8_optimizer_create(&optimizer, &options, NULL);
    if (status == O8_OK) status = o8_optimizer_add_tensor(optimizer, 0, &tensor, NULL);

    float loss = 0;
    for (int step = 0; step < 500 && status == O8_OK; step++) {
        loss = 0;
        for (int i = 0; i < N; i++) {
            grad[i] = weight[i] - (float)i / N;
            loss += grad[i] * grad[i] / N;
        }
        status = o8_optimizer_step(optimizer, NULL);
    }
    o8_optimizer_destroy(optimizer);

    if (status != O8_OK) {
        fprintf(stderr, "%s\n", o8_last_error());
        return 1;
    }
    printf("mean squared error %.2g\n", loss);
    return loss < 1e-4 ? 0 : 1;
}
