// The parameters that one call of the core steps: all those of one device that have a gradient.
#ifndef OPTIM8_TORCH_BATCH_HPP
#define OPTIM8_TORCH_BATCH_HPP

#include <optim8/torch/state.hpp>

namespace optim8::optim::detail {

class Batch {
  public:
    Batch(at::Device where, size_t most) : device(where) { entries_.reserve(most); }

    at::Device device;

    void add(const Parameter &parameter, const at::Tensor &grad, const ParamState &state) {
        Entry &entry = entries_.emplace_back(
            Entry{parameter, state.layout().dense(parameter.weight), state.layout().dense(grad),
                  state.bind(parameter.name.c_str())});
        entry.bound.tensor.weight = entry.weight.data_ptr();
        entry.bound.tensor.grad = entry.grad.data_ptr();
        entry.bound.tensor.grad_dtype = dtype_of(entry.grad).value_or(O8_F32);
        has_copies_ = has_copies_ || !entry.weight.is_same(parameter.weight);
    }

    // The step itself sees only the copy of a weight that has gaps. Views that interleave take long
    // to check, so `passed` remembers the last that were.
    void check_overlap(std::vector<int64_t> &passed) const {
        if (!has_copies_) return;
        std::vector<int64_t> key;
        std::vector<o8_view> views;
        for (const Entry &entry : entries_) {
            const at::Tensor &weight = entry.parameter.weight;
            append_view(key, weight);
            views.push_back({entry.bound.tensor.name, weight.const_data_ptr(), weight.itemsize(),
                             int(weight.dim()), weight.sizes().data(), weight.strides().data()});
        }
        if (key != passed) check(o8_views_check(views.data(), views.size()));
        passed = key;
    }

    void run(o8_config config, const at::Tensor &step_state) {
        std::vector<o8_param> params;
        params.reserve(entries_.size());
        for (Entry &entry : entries_) params.push_back(*entry.bound.param());
        const DeviceScope on(device, config.device);
        config.device = on.device;
        o8_workspace workspace{};
        check(o8_workspace_describe(&workspace, params.data(), params.size()));
        // LibTorch's allocator hands this memory out again only to later work on the same stream.
        const at::Tensor scratch = step_state.new_empty({int64_t(workspace.device.bytes)});
        const at::Tensor host_scratch = at::empty({int64_t(workspace.host.bytes)}, at::kByte);
        workspace.device.data = scratch.data_ptr();
        workspace.host.data = host_scratch.data_ptr();
        auto *shared = static_cast<o8_step_state *>(step_state.data_ptr());
        check(o8_step(&config, params.data(), params.size(), shared, &workspace, on.stream));
        for (const Entry &entry : entries_) finish(entry, config.zero_grad);
    }

  private:
    struct Entry {
        const Parameter &parameter;
        at::Tensor weight, grad; // dense, in the state's order
        ParamState::Binding bound;
    };

    // Autograd learns of a write through the version counter, which torch's own operators bump.
    static void finish(const Entry &entry, bool zeroed_grad) {
        if (!entry.weight.is_same(entry.parameter.weight))
            entry.parameter.weight.copy_(entry.weight);
        for (const at::Tensor &weight : entry.parameter.tied) {
            weight.unsafeGetTensorImpl()->bump_version();
            if (!zeroed_grad || !weight.grad().defined() || weight.grad()._is_zerotensor())
                continue;
            if (entry.grad.is_same(weight.grad()))
                entry.grad.unsafeGetTensorImpl()->bump_version();
            else
                weight.grad().zero_();
        }
    }

    std::vector<Entry> entries_;
    bool has_copies_ = false;
};

} // namespace optim8::optim::detail

#endif
