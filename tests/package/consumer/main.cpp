// The C program's work, through the C++ header.
#include <optim8/optim8.hpp>

#include <cmath>
#include <cstdio>
#include <vector>

int main() try {
    std::vector<float> weight(1 << 18), grad(weight.size(), 1);
    optim8::Optimizer optimizer(optim8::AdamWOptions(0.01));
    optimizer.add({"weight", weight.data(), grad.data(), int64_t(weight.size())});
    optimizer.step();
    optimizer.save("optimizer.safetensors");
    return std::abs(weight.back() + 0.01) < 1e-6 ? 0 : 1;
} catch (const std::exception &error) {
    std::puts(error.what());
    return 1;
}
