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

inline void check_supported(const at::Tensor &tensor, Place place, const char *what) {
    TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested(), "optim8: ", place,
                " has a sparse or nested ", what, " (", tensor.layout(),
                "), and only strided ones are supported");
    TORCH_CHECK(dtype_of(tensor), "optim8: ", place, " has a ", what, " of dtype ",
                tensor.scalar_type(), ", and only Float, BFloat16, Half and Double are supported");
    TORCH_CHECK(tensor.is_cpu() || tensor.is_cuda(), "optim8: ", place, " has its ", what, " on ",
                tensor.device(), ", and only the CPU and CUDA are supported");
}

struct Layout {
    at::DimVector sizes;
    at::DimVector order; // the dimensions, from the outermost in memory to the innermost
    o8_dtype dtype = O8_F32;

    static Layout of(const at::Tensor &weight) {
        Layout layout{at::DimVector(weight.sizes()), at::DimVector(weight.dim()),
                      dtype_of(weight).value_or(O8_F32)};
        at::DimVector &order = layout.order;
        std::iota(order.begin(), order.end(), 0);
        if (weight.is_contiguous()) return layout;
        // The stride of a dimension of size 1 means nothing, so such a dimension keeps its place.
        const auto is_long = [&](int64_t dim) { return weight.size(dim) > 1; };
        at::DimVector sorted;
        std::copy_if(order.begin(), order.end(), std::back_inserter(sorted), is_long);
        std::stable_sort(sorted.begin(), sorted.end(),
                         [&](int64_t a, int64_t b) { return weight.stride(a) > weight.stride(b); });
        const int64_t *next = sorted.begin();
        for (int64_t &dim : order)
            if (is_long(dim)) dim = *next++;
        return layout;
    }

    // Without pointers.
    o8_tensor describe() const {
        int64_t row_length = 1;
        for (size_t i = 1; i < order.size(); i++) row_length *= sizes[order[i]];
        return o8_make_tensor(nullptr, nullptr, nullptr, dtype, order.empty() ? 1 : sizes[order[0]],
                              row_length);
    }

    at::DimVector strides() const {
        at::DimVector dense(sizes.size());
        int64_t stride = 1;
        for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
            dense[*dim] = stride;
            stride *= sizes[*dim];
        }
        return dense;
    }

    // Whether the tensor's memory is its values, dense and in this order.
    bool holds(const at::Tensor &tensor) const {
        if (tensor.is_neg() || tensor._is_zerotensor()) return false;
        const at::DimVector dense = strides();
        for (size_t dim = 0; dim < sizes.size(); dim++)
            if (sizes[dim] > 1 && tensor.strides()[dim] != dense[dim]) return false;
        return true;
    }

    at::Tensor empty(at::TensorOptions options) const {
        return at::empty_strided(sizes, strides(), options);
    }

    // The tensor itself where its strides allow, and otherwise a copy.
    at::Tensor dense(const at::Tensor &tensor) const {
        return holds(tensor) ? tensor : empty(tensor.options()).copy_(tensor);
    }
};

} // namespace optim8::optim::detail

#endif
