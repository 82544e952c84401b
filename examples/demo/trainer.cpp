#include "trainer.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>

using Clock = std::chrono::steady_clock;

static double ms_since(Clock::time_point start) {
    return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

static std::unique_ptr<Device> open_device(o8_device device) {
    optim8::check(o8_device_check(device, nullptr));
#ifdef O8_HAVE_CUDA
    if (device.kind == O8_CUDA) return open_cuda_device(device.index);
#endif
    return std::make_unique<Device>();
}

Trainer::Trainer(const Settings &settings, int state_bits, int steps)
    : random(settings.config.seed), model(settings.dtype, random),
      device(open_device(settings.config.device)), optimizer(settings.options, settings.config),
      peak_lr(settings.options.lr), total_steps(steps) {
    o8_options options = settings.options;
    options.state_bits = state_bits;
    optimizer.set_options(0, options);
    options.weight_decay = 0;
    const size_t biases = optimizer.add_group(options);
    for (Parameter *parameter : model.parameters())
        optimizer.add(parameter->tensor(*device), parameter->rows == 1 ? biases : 0);
}

double Trainer::iterate(std::string_view text) {
    const auto iteration_start = Clock::now();
    Model::Batch batch(batch_size);
    for (std::string_view &example : batch)
        example = text.substr(random() % (text.size() - Model::context), Model::context + 1);

    const double loss = model.forward(batch);
    model.backward(batch, stats().step.loss_scale);
    for (Parameter *parameter : model.parameters()) parameter->store_grad();
    device->send_gradients();

    // A linear rise over the first twentieth of the run, then a linear fall to zero.
    const double done = (step + 0.5) / total_steps;
    const double lr = peak_lr * std::min(done / 0.05, (1 - done) / 0.95);
    optimizer.set_lr(lr);
    const auto step_start = Clock::now();
    optimizer.step(device->stream());
    device->wait();
    step_ms.push_back(ms_since(step_start));

    device->fetch_weights();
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

o8_stats Trainer::stats() const { return optimizer.stats(device->stream()); }

size_t Trainer::parameter_count() {
    size_t count = 0;
    for (const Parameter *parameter : model.parameters()) count += parameter->value.size();
    return count;
}

size_t Trainer::weights_digest() {
    std::string bytes;
    for (const Parameter *parameter : model.parameters())
        bytes.append(reinterpret_cast<const char *>(parameter->value.data()),
                     parameter->value.size() * sizeof(float));
    return std::hash<std::string>()(bytes);
}

size_t Trainer::large_state_bytes() const {
    size_t bytes = 0;
    for (size_t i = 0; i < optimizer.tensor_count(); i++) {
        const o8_param param = optimizer.param(i);
        if (param.tensor->rows * param.tensor->row_length >= param.options->min_8bit_size)
            bytes += param.state->total_bytes;
    }
    return bytes;
}
