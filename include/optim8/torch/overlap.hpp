// The core refuses weights that overlap, but it is given a copy of one that is not dense. Those are
// checked here, element by element, since views such as even and odd columns may interleave.
#ifndef OPTIM8_TORCH_OVERLAP_HPP
#define OPTIM8_TORCH_OVERLAP_HPP

#include <optim8/torch/device.hpp>

#include <set>
#include <vector>

namespace optim8::optim::detail {

class OverlapCheck {
  public:
    using Weight = std::pair<at::Tensor, Place>;

    // `weights` are all that share one storage. Views that passed before pass at once.
    void require_disjoint(const std::vector<Weight> &weights) {
        std::vector<int64_t> views;
        for (const auto &[weight, place] : weights) {
            views.insert(views.end(),
                         {weight.dim(), weight.element_size(), weight.storage_offset()});
            views.insert(views.end(), weight.sizes().begin(), weight.sizes().end());
            views.insert(views.end(), weight.strides().begin(), weight.strides().end());
        }
        if (passed_.count(views)) return;

        const at::Tensor taken = zero_bytes(weights[0].first.storage().nbytes(), at::kCPU);
        for (const auto &[weight, place] : weights) {
            const at::Tensor own = bytes_under(weight, taken);
            TORCH_CHECK(!own.any().item<bool>(), "optim8: ", place, " overlaps an earlier one");
            if (may_repeat(weight)) {
                const at::Tensor alone = at::zeros_like(taken);
                bytes_under(weight, alone).fill_(1);
                TORCH_CHECK(alone.count_nonzero().item<int64_t>() == own.numel(), "optim8: ", place,
                            " has elements that overlap each other");
            }
            own.fill_(1);
        }
        passed_.insert(std::move(views));
    }

  private:
    static bool may_repeat(const at::Tensor &weight) {
        return !weight.is_non_overlapping_and_dense();
    }

    static at::Tensor bytes_under(const at::Tensor &weight, const at::Tensor &map) {
        const int64_t width = weight.element_size();
        at::DimVector sizes(weight.sizes()), strides(weight.strides());
        for (int64_t &stride : strides) stride *= width;
        sizes.push_back(width);
        strides.push_back(1);
        return map.as_strided(sizes, strides, weight.storage_offset() * width);
    }

    std::set<std::vector<int64_t>> passed_;
};

} // namespace optim8::optim::detail

#endif
