#include "parameter.hpp"

#include "half.hpp"

#include <algorithm>

Parameter::Parameter(std::string label, int row_count, int column_count, o8_dtype storage,
                     float deviation, std::mt19937_64 &random)
    : rows(row_count), columns(column_count), value(size_t(rows) * columns), grad(value.size()),
      name(std::move(label)), dtype(storage) {
    std::uniform_real_distribution<float> uniform(-1, 1);
    for (float &weight : value) weight = std::sqrt(3.0F) * deviation * uniform(random);
    if (dtype == O8_F32) return;
    for (const float weight : value)
        value16.push_back(dtype == O8_BF16 ? to_bf16(weight) : to_f16(weight));
    if (dtype == O8_F16) grad16.resize(grad.size());
    load_value();
}

o8_tensor Parameter::tensor() {
    o8_tensor stepped =
        o8_make_tensor(name.c_str(), value.data(), grad.data(), O8_F32, rows, columns);
    if (dtype != O8_F32) {
        stepped.weight = value16.data();
        stepped.dtype = dtype;
    }
    if (dtype == O8_F16) {
        stepped.grad = grad16.data();
        stepped.grad_dtype = O8_F16;
    }
    return stepped;
}

void Parameter::store_grad() {
    if (dtype == O8_F16) std::transform(grad.begin(), grad.end(), grad16.begin(), to_f16);
}

void Parameter::load_value() {
    if (dtype == O8_BF16) std::transform(value16.begin(), value16.end(), value.begin(), from_bf16);
    if (dtype == O8_F16) std::transform(value16.begin(), value16.end(), value.begin(), from_f16);
}
