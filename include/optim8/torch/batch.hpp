// The parameters that one call of the core steps: all those of one device that have a gradient.
#ifndef OPTIM8_TORCH_BATCH_HPP
#define OPTIM8_TORCH_BATCH_HPP

#include <optim8/torch/members.hpp>
#include <optim8/torch/overlap.hpp>
#include <optim8/torch/state.hpp>

namespace optim8::optim::detail {

class Batch {
  public:
    Batch(at::Device where, size_t most) : device(where) { entries_.reserve(most); }

    at::Device device;

    // `options` must last until run() returns.
    void add(const Member &member, const at::Tensor &grad, const o8_options &options,
             const ParamState &state) {
        const Layout &layout = state.layout();
        Entry entry{member,
                    layout.dense(member.weight),
                    layout.dense(grad),
                    layout.describe(),
                    state.bind(),
                    &options};
        entry.tensor.weight = entry.weight.data_ptr();
        entry.tensor.grad = entry.grad.data_ptr();
        entry.tensor.grad_dtype = dtype_of(entry.grad).value_or(O8_F32);
        entries_.push_back(std::move(entry));
    }

    bool has_lr_pointer() const {
        return std::any_of(entries_.begin(), entries_.end(),
                           [](const Entry &entry) { return entry.options->lr_pointer; });
    }

    void check_copied_weights(OverlapCheck &check) const {
        std::map<const c10::StorageImpl *, std::vector<OverlapCheck::Weight>> sharers;
        const auto storage_of = [](const Entry &entry) {
            return entry.member.weight.storage().unsafeGetStorageImpl();
        };
        for (const Entry &entry : entries_)
            if (!entry.weight.is_same(entry.member.weight)) sharers[storage_of(entry)];
        for (const Entry &entry : entries_)
            if (const auto found = sharers.find(storage_of(entry)); found != sharers.end())
                found->second.emplace_back(entry.member.weight, entry.member.place);
        for (const auto &[storage, weights] : sharers) check.require_disjoint(weights);
    }

    void run(o8_config config, const at::Tensor &step_state) {
        std::vector<o8_param> params;
        params.reserve(entries_.size());
        for (Entry &entry : entries_) {
            entry.name = entry.member.place.name();
            entry.tensor.name = entry.name.data();
            params.push_back({&entry.tensor, entry.options, &entry.state});
        }

        const OnDevice on(device, config.device);
        config.device = on.device;
        o8_workspace workspace{};
        check(o8_workspace_describe(&workspace, params.data(), params.size()));
        // LibTorch's allocator hands this memory out again only to later work on the same stream.
        const at::Tensor scratch =
            at::empty({int64_t(workspace.device.bytes)}, step_state.options());
        const at::Tensor host_scratch = at::empty({int64_t(workspace.host.bytes)}, at::kByte);
        workspace.device.data = scratch.data_ptr();
        workspace.host.data = host_scratch.data_ptr();
        auto *shared = static_cast<o8_step_state *>(step_state.data_ptr());
        check(o8_step(&config, params.data(), params.size(), shared, &workspace, on.stream));
        for (const Entry &entry : entries_) finish(entry, config.zero_grad);
    }

  private:
    struct Entry {
        Member member;
        at::Tensor weight, grad; // dense, in the state's order
        o8_tensor tensor;
        o8_state state;
        const o8_options *options;
        Place::Name name{};
    };

    // Autograd learns of a write through the version counter, which torch's own operators bump.
    static void finish(const Entry &entry, bool zeroed_grad) {
        if (!entry.weight.is_same(entry.member.weight)) entry.member.weight.copy_(entry.weight);
        entry.member.each_tensor([&](const at::Tensor &weight) {
            weight.unsafeGetTensorImpl()->bump_version();
            const at::Tensor &grad = weight.grad();
            if (!zeroed_grad || !grad.defined() || grad._is_zerotensor()) return;
            if (entry.grad.is_same(grad))
                grad.unsafeGetTensorImpl()->bump_version();
            else
                grad.zero_();
        });
    }

    std::vector<Entry> entries_;
};

} // namespace optim8::optim::detail

#endif
