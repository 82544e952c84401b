// The optimizer of one rule: the engine, with that rule's option classes and its peer in LibTorch.
#ifndef OPTIM8_TORCH_OPTIMIZER_HPP
#define OPTIM8_TORCH_OPTIMIZER_HPP

#include <optim8/torch/engine.hpp>

namespace optim8::optim {

template <o8_rule Rule> class Optimizer : public detail::Engine {
    using Group = torch::optim::OptimizerParamGroup;
    using Peer = detail::Peer<Rule>;

  public:
    using Options = optim::Options<Rule>;

    explicit Optimizer(const std::vector<Group> &groups, const Options &defaults = {},
                       const Config &config = {})
        : Engine(defaults.clone(), config) {
        check_options(defaults);
        for (const Group &group : groups) add_param_group(group);
    }

    explicit Optimizer(std::vector<at::Tensor> parameters, const Options &defaults = {},
                       const Config &config = {})
        : Optimizer(std::vector<Group>{Group(std::move(parameters))}, defaults, config) {}

    // The options that the group does not set are the optimizer's. It hides the base's function,
    // which would drop those that LibTorch does not know.
    void add_param_group(const Group &group) {
        const o8_options inherited = typed(*defaults_).raw();
        admit(group, group.has_options() ? typed(group.options()).over(inherited) : inherited);
    }

    // A change takes effect in the next step, which converts the state if it has to.
    Options &options(size_t group = 0) {
        Group &chosen = param_groups_.at(group);
        write(chosen, options_of(chosen));
        return static_cast<Options &>(chosen.options());
    }

    void save(torch::serialize::OutputArchive &archive) const override {
        detail::record_of(snapshot(), Rule).write(archive);
    }

    // Also reads what LibTorch's optimizer of this rule saved.
    void load(torch::serialize::InputArchive &archive) override {
        if constexpr (Peer::exists) {
            c10::IValue version;
            if (archive.try_read("pytorch_version", version)) {
                typename Peer::Optimizer theirs = empty_peer();
                theirs.load(archive);
                return from_torch(theirs);
            }
        }
        detail::Snapshot saved = snapshot_without_states();
        detail::read_into(saved, detail::Record(archive), Rule);
        restore(std::move(saved));
    }

    // Takes the options and state of LibTorch's optimizer of this rule, matching parameters by
    // place.
    template <class P = Peer> void from_torch(const typename P::Optimizer &theirs) {
        const torch::NoGradGuard no_grad;
        detail::Snapshot saved = snapshot_without_states();
        const std::vector<Group> &groups = theirs.param_groups();
        detail::require_same_count(groups.size(), saved.groups.size(), "parameter groups");
        for (size_t g = 0; g < groups.size(); g++) {
            detail::require_same_count(groups[g].params().size(), saved.groups[g].states.size(),
                                       c10::str("parameters in group ", g));
            saved.groups[g].options = overlay(groups[g].options(), saved.groups[g].options);
        }
        for (const auto &[weight, place, twins] : members()) {
            const at::Tensor &their_weight = groups[place.group].params()[place.index];
            const auto found = theirs.state().find(their_weight.unsafeGetTensorImpl());
            if (found == theirs.state().end() || !found->second) continue;
            detail::check_supported(weight, place, "weight");
            auto &group = saved.groups[place.group];
            detail::import_state<Rule>(dynamic_cast<const typename P::State &>(*found->second),
                                       group.states[place.index].emplace(detail::Layout::of(weight),
                                                                         group.options,
                                                                         weight.device()),
                                       place);
        }
        restore(std::move(saved));
    }

    // LibTorch's optimizer of this rule over the same parameters, with the options that it has and
    // the decoded state.
    template <class P = Peer> typename P::Optimizer to_torch() const {
        const torch::NoGradGuard no_grad;
        const detail::Snapshot taken = snapshot();
        const o8_options plain = o8_default_options(Rule);
        const o8_config &step = taken.config;
        bool fits = !(step.max_grad_norm > 0 || step.loss_scale > 0 || step.dynamic_loss_scale ||
                      step.skip_nonfinite || step.zero_grad);
        for (const auto &group : taken.groups)
            fits = fits && !group.options.maximize && !group.options.lr_pointer &&
                   group.options.percentile_clipping == plain.percentile_clipping &&
                   group.options.decoupled_weight_decay == plain.decoupled_weight_decay;
        TORCH_CHECK(fits, "optim8: LibTorch's ", o8_rule_name(Rule),
                    " has no maximize, decoupled_weight_decay, lr_pointer, "
                    "clipping, loss scaling, skip_nonfinite or zero_grad: turn them off first");
        typename P::Optimizer theirs = empty_peer();
        for (const auto &[weight, place, twins] : members()) {
            const auto &ours = taken.groups[place.group].states[place.index];
            if (auto state = ours ? detail::export_state<Rule>(*ours, weight) : nullptr)
                theirs.state()[weight.unsafeGetTensorImpl()] = std::move(state);
        }
        return theirs;
    }

  private:
    static Options typed(const torch::optim::OptimizerOptions &options) {
        if (const auto *ours = dynamic_cast<const Options *>(&options)) return *ours;
        if constexpr (Peer::exists)
            if (const auto *theirs = dynamic_cast<const typename Peer::Options *>(&options))
                return *theirs;
        TORCH_CHECK(false, "optim8: a group has the options of another rule than ",
                    o8_rule_name(Rule));
    }

    // `base`, with all the fields that LibTorch's class has.
    static o8_options overlay(const torch::optim::OptimizerOptions &options, o8_options base) {
        const Options given = typed(options);
        detail::each_peer_field<Rule>(static_cast<const typename Peer::Options &>(given),
                                      [&](auto value, auto field) { base.*field = value; });
        return base;
    }

    // set_options() may have given the group LibTorch's own class.
    o8_options read(const torch::optim::OptimizerOptions &options) const final {
        if (const auto *ours = dynamic_cast<const Options *>(&options)) return ours->raw();
        return overlay(options, typed(*defaults_).raw());
    }

    // In place if it can, so that references to the options stay good.
    void write(Group &group, const o8_options &options) final {
        if (!group.has_options() || !dynamic_cast<Options *>(&group.options()))
            group.set_options(std::make_unique<Options>());
        static_cast<Options &>(group.options()).assign(options);
    }

    template <class P = Peer> typename P::Optimizer empty_peer() const {
        using Theirs = typename P::Options;
        const std::vector<o8_options> all = all_options();
        typename P::Optimizer theirs(param_groups_, Theirs(typed(*defaults_)));
        for (size_t g = 0; g < all.size(); g++) {
            Options ours;
            ours.assign(all[g]);
            theirs.param_groups()[g].set_options(std::make_unique<Theirs>(ours));
        }
        return theirs;
    }
};

} // namespace optim8::optim

#endif
