// The core works on dense memory, with weight, gradient and state in one element order. That order
// is the weight's own.
#ifndef OPTIM8_TORCH_LAYOUT_HPP
#define OPTIM8_TORCH_LAYOUT_HPP

#include <optim8/torch/device.hpp>

#include <algorithm>
#include <numeric>

namespace optim8::optim::detail {

inline std::optional<o8_dtype> dtype_of(const at::Tensor &tensor) {
    switch (tensor.scalar_type()) {
    case at::kFloat: return O8_F32;
    case at::kBFloat16: return O8_BF16;
    case at::kHalf: return O8_F16;
    case at::kDouble: return O8_F64;
    default: return std::nullopt;
    }
}

struct Layout {
    at::DimVector sizes;
    at::DimVector order; // the dimensions, from the outermost in memory to the innermost
    o8_dtype dtype = O8_F32;

    static Layout of(const at::Tensor &weight) {
        at::DimVector order(weight.dim()), sorted;
        std::iota(order.begin(), order.end(), 0);
        // The stride of a dimension of size 1 means nothing, so such a dimension keeps its place.
        const auto is_long = [&](int64_t dim) { return weight.size(dim) > 1; };
        std::copy_if(order.begin(), order.end(), std::back_inserter(sorted), is_long);
        std::stable_sort(sorted.begin(), sorted.end(),
                         [&](int64_t a, int64_t b) { return weight.stride(a) > weight.stride(b); });
        const int64_t *next = sorted.begin();
        for (int64_t &dim : order)
            if (is_long(dim)) dim = *next++;
        return {at::DimVector(weight.sizes()), order, dtype_of(weight).value_or(O8_F32)};
    }

    // Without pointers.
    o8_tensor describe(const char *name) const {
        int64_t row_length = 1;
        for (size_t i = 1; i < order.size(); i++) row_length *= sizes[order[i]];
        const int64_t rows = order.empty() ? 1 : sizes[order[0]];
        return o8_make_tensor(name, nullptr, nullptr, dtype, rows, row_length);
    }

    // Whether the tensor's memory is its values, dense and in this shape and order.
    bool holds(const at::Tensor &tensor) const {
        if (!tensor.sizes().equals(sizes) || tensor.is_neg() || tensor._is_zerotensor())
            return false;
        int64_t stride = 1;
        for (auto dim = order.rbegin(); dim != order.rend(); stride *= sizes[*dim++])
            if (sizes[*dim] > 1 && tensor.strides()[*dim] != stride) return false;
        return true;
    }

    at::Tensor empty(at::TensorOptions options) const {
        return at::empty_permuted(sizes, order, options);
    }

    // The tensor itself where its strides allow, and otherwise a copy.
    at::Tensor dense(const at::Tensor &tensor) const {
        return holds(tensor) ? tensor : empty(tensor.options()).copy_(tensor);
    }

    // The bytes of an array in this order, moved to that of `other`.
    at::Tensor reorder(const at::Tensor &bytes, const Layout &other) const {
        const at::Tensor positions = empty(bytes.options().dtype(at::kLong));
        const int64_t count = positions.numel();
        positions.as_strided({count}, {1}).copy_(at::arange(count));
        const at::Tensor sources = other.dense(positions).as_strided({count}, {1});
        return bytes.view({count, -1}).index_select(0, sources).flatten();
    }
};

} // namespace optim8::optim::detail

#endif
