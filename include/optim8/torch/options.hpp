// A parameter group's options. Where LibTorch has the rule, they derive from its class and keep its
// fields there, so a trainer's static_cast<torch::optim::AdamWOptions &> goes on working.
#ifndef OPTIM8_TORCH_OPTIONS_HPP
#define OPTIM8_TORCH_OPTIONS_HPP

#include <optim8/options.hpp>
#include <optim8/torch/peers.hpp>

#include <bitset>

namespace optim8::optim {
namespace detail {

// The options that are saved: all but the rule and the pointer.
template <class Visit> void each_option(Visit visit) {
    visit("lr", &o8_options::lr);
    visit("weight_decay", &o8_options::weight_decay);
    visit("decoupled_weight_decay", &o8_options::decoupled_weight_decay);
    visit("maximize", &o8_options::maximize);
    visit("beta1", &o8_options::beta1);
    visit("beta2", &o8_options::beta2);
    visit("eps", &o8_options::eps);
    visit("amsgrad", &o8_options::amsgrad);
    visit("alpha", &o8_options::alpha);
    visit("centered", &o8_options::centered);
    visit("momentum", &o8_options::momentum);
    visit("dampening", &o8_options::dampening);
    visit("nesterov", &o8_options::nesterov);
    visit("clip_thresh", &o8_options::clip_thresh);
    visit("lr_decay", &o8_options::lr_decay);
    visit("initial_accumulator", &o8_options::initial_accumulator);
    visit("beta3", &o8_options::beta3);
    visit("alpha_warmup", &o8_options::alpha_warmup);
    visit("beta3_warmup", &o8_options::beta3_warmup);
    visit("trust_coefficient", &o8_options::trust_coefficient);
    visit("percentile_clipping", &o8_options::percentile_clipping);
    visit("state_bits", &o8_options::state_bits);
    visit("min_8bit_size", &o8_options::min_8bit_size);
    visit("codec", &o8_options::codec);
    visit("rounding", &o8_options::rounding);
}

// Likewise, without what is the process's: the device, zero_grad, the pointers and the callback.
template <class Visit> void each_setting(Visit visit) {
    visit("seed", &o8_config::seed);
    visit("max_grad_norm", &o8_config::max_grad_norm);
    visit("skip_nonfinite", &o8_config::skip_nonfinite);
    visit("loss_scale", &o8_config::loss_scale);
    visit("dynamic_loss_scale", &o8_config::dynamic_loss_scale);
    visit("growth_factor", &o8_config::growth_factor);
    visit("backoff_factor", &o8_config::backoff_factor);
    visit("growth_interval", &o8_config::growth_interval);
}

static_assert(sizeof(o8_options) == 208 && sizeof(o8_config) == 120,
              "a field that is new must be listed above, or it will not be saved");

template <o8_rule Rule> class TorchStorage : public Peer<Rule>::Options {
  public:
    using Theirs = typename Peer<Rule>::Options;

    TorchStorage() : Theirs(any_of_theirs()) { assign(o8_default_options(Rule)); }

    template <class T, std::enable_if_t<Peer<Rule>::exists && std::is_same_v<T, Theirs>, int> = 0>
    TorchStorage(const T &theirs) : Theirs(theirs) {}

    o8_options raw() const {
        o8_options options = own_;
        each_peer_field<Rule>(static_cast<const Theirs &>(*this),
                              [&](auto value, auto field) { options.*field = value; });
        return options;
    }

    void assign(const o8_options &options) {
        own_ = options;
        each_peer_field<Rule>(static_cast<Theirs &>(*this),
                              [&](auto &value, auto field) { value = options.*field; });
    }

    // `defaults`, with the fields that were set here. Setting one through LibTorch's class leaves
    // no trace, so there it counts as set if it is not that class's default, as LibTorch has it.
    o8_options over(o8_options defaults) const {
        const o8_options options = raw(), unset = o8_default_options(Rule);
        const auto take = [&](const char *, auto field) {
            if (was_set_[offset_of(field)] || options.*field != unset.*field)
                defaults.*field = options.*field;
        };
        each_option(take);
        take("lr_pointer", &o8_options::lr_pointer);
        return defaults;
    }

    double get_lr() const override { return raw().lr; }
    void set_lr(double lr) override {
        TORCH_CHECK(!own_.lr_pointer, "optim8: lr has no effect on a group that has an lr_pointer");
        store(&o8_options::lr, lr);
    }

  protected:
    template <class T> void store(T o8_options::*field, T value) {
        o8_options options = raw();
        options.*field = value;
        assign(options);
        was_set_.set(offset_of(field));
    }

  private:
    static Theirs any_of_theirs() {
        if constexpr (Peer<Rule>::exists)
            return Theirs(0);
        else
            return Theirs();
    }

    template <class T> size_t offset_of(T o8_options::*field) const {
        return reinterpret_cast<const char *>(&(own_.*field)) -
               reinterpret_cast<const char *>(&own_);
    }

    o8_options own_ = o8_default_options(Rule);
    std::bitset<sizeof(o8_options)> was_set_; // by the field's offset
};

} // namespace detail

// Made from nothing, from a learning rate, or from LibTorch's options for the rule.
template <o8_rule Rule>
struct Options : optim8::detail::Fields<Rule, Options<Rule>, detail::TorchStorage<Rule>> {
    using Fields = optim8::detail::Fields<Rule, Options, detail::TorchStorage<Rule>>;
    using Fields::Fields;

    std::unique_ptr<torch::optim::OptimizerOptions> clone() const override {
        return std::make_unique<Options>(*this);
    }
};

} // namespace optim8::optim

#endif
