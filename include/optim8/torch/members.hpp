// The parameters of an optimizer's groups, each listed once however it is tied.
#ifndef OPTIM8_TORCH_MEMBERS_HPP
#define OPTIM8_TORCH_MEMBERS_HPP

#include <optim8/torch/layout.hpp>

#include <torch/optim/optimizer.h>

namespace optim8::optim::detail {

struct Member {
    at::Tensor weight;
    Place place;
    std::vector<at::Tensor> twins; // later tensors of the group that view the same elements

    template <class Visit> void each_tensor(Visit visit) const {
        visit(weight);
        for (const at::Tensor &twin : twins) visit(twin);
    }
};

// Null unless it is a strided tensor with memory.
inline const void *address_of(const at::Tensor &tensor) {
    if (!tensor.has_storage() || tensor.is_nested() || tensor.numel() == 0) return nullptr;
    const auto *base = static_cast<const char *>(tensor.storage().data());
    return base ? base + tensor.storage_offset() * tensor.element_size() : nullptr;
}

inline bool view_the_same(const at::Tensor &a, const at::Tensor &b) {
    return a.is_same(b) ||
           (address_of(a) && address_of(a) == address_of(b) && a.dtype() == b.dtype() &&
            a.sizes() == b.sizes() && a.strides() == b.strides() && a.is_neg() == b.is_neg());
}

// Module::parameters() lists a tied weight once for each use, and set_data() ties two tensors.
// Either way there is one weight, so it gets one step.
inline std::vector<Member>
members_of(const std::vector<torch::optim::OptimizerParamGroup> &groups) {
    size_t count = 0;
    for (const auto &group : groups) count += group.params().size();
    std::vector<Member> found;
    ska::flat_hash_map<const void *, Place> seen(2 * count);
    ska::flat_hash_map<const void *, size_t> by_address(2 * count);
    for (size_t g = 0; g < groups.size(); g++) {
        const std::vector<at::Tensor> &weights = groups[g].params();
        for (size_t i = 0; i < weights.size(); i++) {
            const Place place{g, i};
            const auto [first, is_new] = seen.emplace(weights[i].unsafeGetTensorImpl(), place);
            TORCH_CHECK(first->second.group == g, "optim8: ", place, " is also ", first->second,
                        ", and can be in only one group");
            if (!is_new) continue;
            const size_t earlier =
                by_address.emplace(address_of(weights[i]), found.size()).first->second;
            if (earlier < found.size() && found[earlier].place.group == g &&
                view_the_same(found[earlier].weight, weights[i]))
                found[earlier].twins.push_back(weights[i]);
            else
                found.push_back({weights[i], place, {}});
        }
    }
    return found;
}

inline void check_steppable(const at::Tensor &weight, Place place) {
    const at::Tensor &grad = weight.grad();
    check_supported(weight, place, "weight");
    check_supported(grad, place, "gradient");
    TORCH_CHECK(grad.sizes() == weight.sizes() && grad.device() == weight.device(),
                "optim8: ", place, " has shape ", weight.sizes(), " on ", weight.device(),
                ", but its gradient has shape ", grad.sizes(), " on ", grad.device());
    TORCH_CHECK(has_its_memory(weight) && has_its_memory(grad), "optim8: ", place, " has a ",
                has_its_memory(weight) ? "gradient" : "weight",
                " whose storage is smaller than its shape needs: it was resized or freed");
    TORCH_CHECK(!weight.is_inference() || c10::InferenceMode::is_enabled(), "optim8: ", place,
                " is an inference tensor, which cannot be updated");
}

// Undefined if it has none. Twins' gradients add up, as those of one tensor's uses do, unless they
// are one gradient.
inline at::Tensor checked_grad(const Member &member) {
    c10::SmallVector<at::Tensor, 2> grads;
    member.each_tensor([&](const at::Tensor &weight) {
        if (!weight.grad().defined()) return;
        check_steppable(weight, member.place);
        const auto is_this = [&](const at::Tensor &grad) {
            return view_the_same(grad, weight.grad());
        };
        if (std::none_of(grads.begin(), grads.end(), is_this)) grads.push_back(weight.grad());
    });
    return grads.empty() ? at::Tensor() : std::accumulate(grads.begin() + 1, grads.end(), grads[0]);
}

} // namespace optim8::optim::detail

#endif
