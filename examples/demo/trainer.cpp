#include "trainer.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <stdexcept>

using Clock = std::chrono::steady_clock;

static double ms_since(Clock::time_point start) {
    return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

static void check(o8_status status) {
    if (status != O8_OK) throw std::runtime_error(o8_last_error());
}

Trainer::Trainer(const Settings &settings, int state_bits, int steps)
    : random(settings.config.seed), model(settings.dtype, random), peak_lr(settings.options.lr),
      total_steps(steps) {
    o8_config config = settings.config;
    config.device.threads = 1; // the other run has the other core
    o8_options options = settings.options;
    options.state_bits = state_bits;
    o8_optimizer *created = nullptr;
    check(o8_optimizer_create(&created, &options, &config));
    optimizer.reset(created);

    size_t biases = 0;
    options.weight_decay = 0;
    check(o8_optimizer_add_group(optimizer.get(), &options, &biases));
    for (Parameter *parameter : model.parameters()) {
        const o8_tensor tensor = parameter->tensor();
        const size_t group = parameter->rows == 1 ? biases : 0;
        check(o8_optimizer_add_tensor(optimizer.get(), group, &tensor, nullptr));
    }
}

double Trainer::iterate(std::string_view text) {
    const auto iteration_start = Clock::now();
    Model::Batch batch(batch_size);
    for (std::string_view &example : batch)
        example = text.substr(random() % (text.size() - Model::context), Model::context + 1);

    const double loss = model.forward(batch);
    model.backward(batch, o8_optimizer_step_state(optimizer.get())->loss_scale);
    for (Parameter *parameter : model.parameters()) parameter->store_grad();

    // A linear rise over the first twentieth of the run, then a linear fall to zero.
    const double done = (step + 0.5) / total_steps;
    const double lr = peak_lr * std::min(done / 0.05, (1 - done) / 0.95);
    check(o8_optimizer_set_lr(optimizer.get(), O8_ALL_GROUPS, lr));
    const auto step_start = Clock::now();
    check(o8_optimizer_step(optimizer.get(), nullptr));
    step_ms.push_back(ms_since(step_start));

    for (Parameter *parameter : model.parameters()) parameter->load_value();
    iteration_ms.push_back(ms_since(iteration_start));
    return loss;
}

double Trainer::train(std::string_view text, int until_step) {
    const int count = until_step - step;
    double sum = 0;
    for (; step < until_step; step++) sum += iterate(text);
    return sum / count;
}

double Trainer::evaluate(std::string_view text, size_t most_examples) {
    const size_t available = text.size() - Model::context;
    const size_t count = std::min(available, most_examples);
    double sum = 0;
    for (size_t i = 0; i < count;) {
        Model::Batch batch;
        for (; i < count && batch.size() < batch_size; i++)
            batch.push_back(text.substr(i * available / count, Model::context + 1));
        sum += model.forward(batch) * double(batch.size());
    }
    return sum / double(count);
}

std::string Trainer::continue_text(const std::string &prompt, int length) {
    return model.generate(prompt, length, random);
}

o8_stats Trainer::stats() const {
    o8_stats stats{};
    check(o8_optimizer_stats(optimizer.get(), &stats, nullptr));
    return stats;
}

size_t Trainer::parameter_count() {
    size_t count = 0;
    for (const Parameter *parameter : model.parameters()) count += parameter->value.size();
    return count;
}

size_t Trainer::large_state_bytes() const {
    size_t bytes = 0;
    for (size_t i = 0; i < o8_optimizer_tensor_count(optimizer.get()); i++) {
        o8_param param{};
        check(o8_optimizer_param(optimizer.get(), i, &param));
        if (param.tensor->rows * param.tensor->row_length >= param.options->min_8bit_size)
            bytes += param.state->total_bytes;
    }
    return bytes;
}
