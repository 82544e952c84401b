// Times optim8's AdamW and torch::optim::AdamW in turn, so that both see the same machine.
#include <optim8/torch.hpp>

#include <torch/cuda.h>

#include <chrono>
#include <cstdio>
#include <getopt.h>

static const char usage[] = R"(Usage: o8_torch_bench [OPTION]...
Times a step of optim8's AdamW and of LibTorch's, on the GPU if there is one.

  --parameters N  in each model of large tensors (default 33554432); the others are smaller
  --repeats N     timed steps of each optimizer, of which the median counts (default 9)
)";

struct Settings {
    int64_t parameters = 1 << 25, repeats = 9;
};

struct Model {
    std::vector<int64_t> shape;
    int64_t count;
    at::ScalarType dtype;
};

static Settings parse_settings(int argc, char **argv) {
    static const option known[] = {{"parameters", required_argument, nullptr, 'p'},
                                   {"repeats", required_argument, nullptr, 'r'},
                                   {"help", no_argument, nullptr, 'h'},
                                   {}};
    Settings settings;
    for (int key = 0; (key = getopt_long(argc, argv, "h", known, nullptr)) != -1;) {
        if (key == 'h') std::fputs(usage, stdout), std::exit(EXIT_SUCCESS);
        if (key == '?') throw std::runtime_error("see --help");
        char *end = nullptr;
        const int64_t number = std::strtoll(optarg, &end, 10);
        if (*end || number < 1)
            throw std::runtime_error(std::string("'") + optarg + "' is no whole number from 1");
        (key == 'p' ? settings.parameters : settings.repeats) = number;
    }
    if (optind < argc) throw std::runtime_error("unexpected argument; see --help");
    return settings;
}

static std::vector<at::Tensor> weights_of(const Model &model, at::Device device) {
    const at::Tensor noise = at::randn(model.shape, at::device(device).dtype(model.dtype));
    std::vector<at::Tensor> weights;
    for (int64_t i = 0; i < model.count; i++) {
        weights.push_back(noise.clone().requires_grad_());
        weights.back().mutable_grad() = 0.01 * noise.flip(0);
    }
    return weights;
}

static double step_ms(torch::optim::Optimizer &optimizer, at::Device device) {
    if (device.is_cuda()) torch::cuda::synchronize();
    const auto start = std::chrono::steady_clock::now();
    optimizer.step();
    if (device.is_cuda()) torch::cuda::synchronize();
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
        .count();
}

static void compare(const Model &model, at::Device device, int64_t repeats) {
    using optim8::optim::AdamWOptions;
    torch::optim::AdamW theirs(weights_of(model, device));
    optim8::optim::AdamW wide(weights_of(model, device), AdamWOptions().state_bits(32));
    optim8::optim::AdamW narrow(weights_of(model, device), AdamWOptions().state_bits(8));
    torch::optim::Optimizer *const optimizers[] = {&theirs, &wide, &narrow};
    const int64_t warm_up = 2;
    std::vector<double> times[3];
    for (int64_t round = -warm_up; round < repeats; round++) {
        for (size_t i = 0; i < 3; i++) {
            const double ms = step_ms(*optimizers[i], device);
            if (round >= 0) times[i].push_back(ms);
        }
    }
    double median[3];
    for (size_t i = 0; i < 3; i++) {
        std::sort(times[i].begin(), times[i].end());
        median[i] = times[i][repeats / 2];
    }
    const std::string name = c10::str(model.count, " x ", at::IntArrayRef(model.shape));
    std::printf("%-20s %-9s %9.2f %9.2f %6.1fx %9.2f %6.1fx\n", name.c_str(),
                c10::toString(model.dtype), median[0], median[1], median[0] / median[1], median[2],
                median[0] / median[2]);
    std::fflush(stdout);
}

int main(int argc, char **argv) try {
    const Settings settings = parse_settings(argc, argv);
    const at::Device device = torch::cuda::is_available() ? at::kCUDA : at::kCPU;
    const auto share = [&](int64_t divisor) {
        return (settings.parameters + divisor - 1) / divisor;
    };
    std::printf("Milliseconds a step on %s, with %d threads\n%-20s %-9s %9s %17s %17s\n",
                device.str().c_str(), at::get_num_threads(), "tensors", "dtype", "torch",
                "optim8 32-bit", "optim8 8-bit");
    const Model models[] = {{{share(2 * 4096), 4096}, 2, at::kFloat},
                            {{share(32 * 1024), 1024}, 32, at::kFloat},
                            {{share(32 * 1024), 1024}, 32, at::kBFloat16},
                            {{16, 4096}, share(2 * 16 * 4096), at::kFloat},
                            {{64, 64}, share(8 * 64 * 64), at::kFloat},
                            {{256}, share(128 * 256), at::kFloat}};
    for (const Model &model : models) compare(model, device, settings.repeats);
} catch (const std::exception &error) {
    std::fprintf(stderr, "o8_torch_bench: %s\n", error.what());
    return EXIT_FAILURE;
}
