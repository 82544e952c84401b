// What the optimizers of all rules do alike: stepping, and taking and restoring snapshots.
#ifndef OPTIM8_TORCH_ENGINE_HPP
#define OPTIM8_TORCH_ENGINE_HPP

#include <optim8/optim8.hpp>
#include <optim8/torch/batch.hpp>
#include <optim8/torch/snapshot.hpp>
#include <optim8/torch/watch.hpp>

#include <torch/utils.h>

namespace optim8::optim::detail {

class Engine : public torch::optim::Optimizer {
  public:
    at::Tensor step(LossClosure closure = nullptr) override {
        at::Tensor loss;
        if (closure) {
            const at::AutoGradMode with_grad(true);
            loss = closure();
        }
        const torch::NoGradGuard no_grad;
        std::vector<o8_options> options = all_options();
        for (o8_options &of_group : options) {
            if (of_group.lr < 0 && of_group.lr > -lr_rounding_error) of_group.lr = 0;
            check_options(of_group);
        }
        std::vector<Batch> batches = gather(options);
        for (size_t i = 0; i < batches.size(); i++) {
            if (i == step_states_.size())
                step_states_.push_back(zero_bytes(sizeof(o8_step_state), batches[i].device));
            step_states_[i] = step_states_[i].to(batches[i].device);
            batches[i].run(config_, step_states_[i]);
        }
        // Last, since a handler may throw the warning.
        watches_.resize(step_states_.size());
        for (size_t i = 0; i < batches.size(); i++) watches_[i].after_step(step_states_[i]);
        return loss;
    }

    const o8_config &config() const { return config_; }

    // A new loss_scale or dynamic_loss_scale restarts the scale. Waits for the device.
    void set_config(const o8_config &config) {
        const float first = first_scale(config);
        o8_step_state state = step_state();
        if (config.loss_scale != config_.loss_scale ||
            config.dynamic_loss_scale != config_.dynamic_loss_scale) {
            state.loss_scale = first;
            state.finite_streak = 0;
        }
        replace_step_state(state);
        config_ = config;
    }

    // The loss to call backward() on under a loss scale. It does not wait for the device.
    at::Tensor scale(const at::Tensor &loss) const {
        const int64_t index = offsetof(o8_step_state, loss_scale) / sizeof(float);
        const at::Tensor factor = step_states_[0].view(at::kFloat)[index];
        // 65536 is beyond fp16.
        return loss.to(at::promote_types(loss.scalar_type(), at::kFloat)) *
               factor.to(loss.device(), at::kFloat, false, true);
    }

    // The gradient norm, the loss scale and the counts of what was skipped. Waits for the device.
    o8_step_state step_state() const {
        auto state = read_as<o8_step_state>(step_states_[0]);
        for (size_t i = 1; i < step_states_.size(); i++)
            state.nonfinite += read_as<o8_step_state>(step_states_[i]).nonfinite;
        return state;
    }

    // Null until the parameter has had a gradient.
    const ParamState *state_of(const at::Tensor &parameter) const {
        const auto found = state_.find(parameter.unsafeGetTensorImpl());
        return found == state_.end() ? nullptr : &as_ours(*found->second);
    }

    size_t state_bytes() const {
        size_t bytes = 0;
        for (const auto &entry : state_) bytes += as_ours(*entry.second).bytes();
        return bytes;
    }

  protected:
    Engine(std::unique_ptr<torch::optim::OptimizerOptions> defaults, const o8_config &config)
        : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(), std::move(defaults)),
          config_(config) {
        o8_step_state state{};
        state.loss_scale = first_scale(config);
        replace_step_state(state);
    }

    virtual o8_options read(const torch::optim::OptimizerOptions &options) const = 0;
    virtual void write(torch::optim::OptimizerParamGroup &group, const o8_options &options) = 0;

    static void check_options(const o8_options &options) {
        const o8_tensor tensor = Layout().describe();
        o8_state state;
        check(o8_state_describe(&state, &tensor, &options));
        TORCH_CHECK(options.rounding != O8_ROUND_MASTER,
                    "optim8: rounding is O8_ROUND_MASTER, which needs a master of the caller's; "
                    "O8_ROUND_RESIDUAL16 keeps the same fp32 weights in the state");
    }

    // A schedule that has ended may leave the lr under zero. Only a step with it is refused.
    static void check_stored_options(o8_options options) {
        options.lr = std::abs(options.lr);
        check_options(options);
    }

    // Takes time for this group's parameters only.
    void admit(const torch::optim::OptimizerParamGroup &group, const o8_options &options) {
        check_options(options);
        notice_added_groups();
        Optimizer::add_param_group(torch::optim::OptimizerParamGroup(group.params()));
        try {
            write(param_groups_.back(), options);
            const auto was_admitted = [&](const at::Tensor &weight) {
                return admitted_.count(weight.unsafeGetTensorImpl()) > 0;
            };
            if (std::any_of(group.params().begin(), group.params().end(), was_admitted)) members();
        } catch (...) {
            param_groups_.pop_back();
            throw;
        }
        known_groups_ = param_groups_.size();
        for (const at::Tensor &weight : param_groups_.back().params()) {
            admitted_.insert(weight.unsafeGetTensorImpl());
            if (weight.is_cuda() && step_states_[0].is_cpu())
                step_states_[0] = step_states_[0].to(weight.device());
        }
    }

    o8_options options_of(const torch::optim::OptimizerParamGroup &group) const {
        notice_added_groups();
        return read(group.has_options() ? group.options() : *defaults_);
    }

    std::vector<o8_options> all_options() const {
        std::vector<o8_options> options;
        options.reserve(param_groups_.size());
        for (const auto &group : param_groups_) options.push_back(options_of(group));
        return options;
    }

    std::vector<Member> members() const { return members_of(param_groups_); }

    Snapshot snapshot_without_states() const {
        Snapshot snapshot{config_, step_state(), {}};
        for (const o8_options &options : all_options()) {
            const size_t count = param_groups_[snapshot.groups.size()].params().size();
            snapshot.groups.push_back({options, std::vector<std::optional<ParamState>>(count)});
        }
        return snapshot;
    }

    // It shares the state's tensors.
    Snapshot snapshot() const {
        Snapshot taken = snapshot_without_states();
        for (const Snapshot::Group &group : taken.groups) check_stored_options(group.options);
        for (const Member &member : members())
            if (const ParamState *state = state_of(member.weight)) {
                state->bind(); // refuses buffers that cannot be read
                taken.groups[member.place.group].states[member.place.index] = *state;
            }
        fit_states(taken);
        for (Snapshot::Group &group : taken.groups) // the lr beside a pointer was never used
            if (auto *rate = const_cast<float *>(group.options.lr_pointer)) {
                const auto lr =
                    at::from_blob(rate, {}, at::TensorOptions(at::kFloat).device(home()))
                        .item<double>();
                if (std::isfinite(lr)) group.options.lr = lr;
            }
        return taken;
    }

    void restore(Snapshot saved) {
        const float first = first_scale(saved.config);
        check(o8_step_state_check(&saved.step_state));
        if (saved.step_state.loss_scale == 0) saved.step_state.loss_scale = first;
        for (size_t g = 0; g < saved.groups.size(); g++) {
            const Snapshot::Group &group = saved.groups[g];
            check_stored_options(group.options);
            for (size_t i = 0; i < group.states.size(); i++)
                if (const auto &state = group.states[i]) state->check_values({g, i});
        }
        fit_states(saved);
        decltype(state_) states;
        for (const Member &member : members())
            if (auto &state = saved.groups[member.place.group].states[member.place.index])
                states[member.weight.unsafeGetTensorImpl()] =
                    std::make_unique<ParamState>(std::move(*state));

        replace_step_state(saved.step_state);
        for (size_t g = 0; g < param_groups_.size(); g++)
            write(param_groups_[g], saved.groups[g].options);
        state_.swap(states);
        config_ = saved.config;
    }

  private:
    // By which a schedule's arithmetic may miss zero.
    static constexpr double lr_rounding_error = 1e-12;

    void notice_added_groups() const {
        if (std::exchange(known_groups_, param_groups_.size()) >= param_groups_.size()) return;
        TORCH_WARN(
            "optim8: torch::optim::Optimizer::add_param_group() is not virtual, and "
            "keeps only the fields of LibTorch's own options for the rule: none, not even lr, "
            "if LibTorch lacks the rule. Call it on optim8's class to keep them all.");
    }

    void replace_step_state(const o8_step_state &state) {
        step_states_ = {bytes_of(state, home())};
        watches_.clear();
        watches_.emplace_back(state);
    }

    static ParamState &as_ours(torch::optim::OptimizerParamState &state) {
        TORCH_CHECK(typeid(state) == typeid(ParamState),
                    "optim8: state() holds another optimizer's state; from_torch() converts that");
        return static_cast<ParamState &>(state);
    }

    // Also checks the config, which a handle does when it is made.
    static float first_scale(const o8_config &config) {
        TORCH_CHECK(config.device.kind == O8_CPU,
                    "optim8: the config names a device, but each parameter is stepped where it is");
        TORCH_CHECK(!config.all_reduce, "optim8: all_reduce is for shards, and these are whole");
        try {
            return optim8::Optimizer(optim8::SGDOptions(), config).step_state()->loss_scale;
        } catch (const optim8::Error &error) {
            TORCH_CHECK(false, "optim8: ", error.what());
        }
    }

    // Where the step state waits for the next step.
    at::Device home() const {
        for (const auto &group : param_groups_)
            for (const at::Tensor &weight : group.params())
                if (weight.is_cuda()) return weight.device();
        return at::kCPU;
    }

    void fit_states(Snapshot &snapshot) const {
        const torch::NoGradGuard no_grad;
        for (const Member &member : members()) {
            Snapshot::Group &group = snapshot.groups[member.place.group];
            auto &state = group.states[member.place.index];
            if (!state) continue;
            check_supported(member.weight, member.place, "weight");
            state->fit(Layout::of(member.weight), group.options, member.weight.device(),
                       member.place);
        }
    }

    const ParamState &state_for(const Member &member, const o8_options &options) {
        const Layout layout = Layout::of(member.weight);
        const at::Device device = member.weight.device();
        void *key = member.weight.unsafeGetTensorImpl();
        if (const auto found = state_.find(key); found != state_.end()) {
            ParamState &state = as_ours(*found->second);
            state.fit(layout, options, device, member.place);
            return state;
        }
        auto fresh = std::make_unique<ParamState>(layout, options, device);
        return as_ours(*(state_[key] = std::move(fresh)));
    }

    std::vector<Batch> gather(const std::vector<o8_options> &options) {
        std::vector<Batch> batches;
        const std::vector<Member> all = members();
        for (const Member &member : all) {
            const at::Tensor grad = checked_grad(member);
            if (!grad.defined()) continue;
            const at::Device device = member.weight.device();
            auto batch = std::find_if(batches.begin(), batches.end(),
                                      [&](const Batch &other) { return other.device == device; });
            if (batch == batches.end()) batch = batches.emplace(batch, device, all.size());
            const o8_options &of_group = options[member.place.group];
            batch->add(member, grad, of_group, state_for(member, of_group));
        }
        for (const Batch &batch : batches) {
            batch.check_copied_weights(overlap_check_);
            if (batches.size() > 1) check_among_several(batch);
        }
        return batches;
    }

    // Each device gets a call of its own, which cannot see the others' gradients or memory.
    void check_among_several(const Batch &batch) const {
        TORCH_CHECK(config_.max_grad_norm == 0 && !config_.skip_nonfinite &&
                        config_.loss_scale == 0 && !config_.dynamic_loss_scale &&
                        !config_.grad_scale_pointer && !config_.skip_pointer &&
                        !batch.has_lr_pointer(),
                    "optim8: max_grad_norm, skip_nonfinite, loss scaling and the options that are "
                    "pointers need all gradients on one device");
        check(o8_device_check(OnDevice(batch.device).device, nullptr));
    }

    o8_config config_;
    std::vector<at::Tensor> step_states_; // one o8_step_state for each batch of a step
    std::vector<Watch> watches_;          // one for each of those
    OverlapCheck overlap_check_;
    ska::flat_hash_set<const void *> admitted_; // some may have left their groups since
    mutable size_t known_groups_ = 0;
};

} // namespace optim8::optim::detail

#endif
